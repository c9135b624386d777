"""Saving and restoring arrays."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from mjx_catpol import UserError
from mjx_catpol.storage.array_trees import read_arrays, write_arrays
from tests.helpers.toy_envs import make_toy_loop


def make_abstract_arrays(shape, dtype):
    return {"x": jax.ShapeDtypeStruct(shape, dtype, sharding=jnp.zeros(()).sharding)}


@pytest.mark.parametrize("name", ["a\\b", "lr[3]*?", "a b%20#é", "plain"])
def test_arrays_round_trip_under_any_directory_name(name, tmp_path):
    write_arrays(tmp_path / name / "partial/item", {"x": jnp.arange(3.0)})
    directory = (tmp_path / name / "partial").rename(tmp_path / name / "000001")
    restored = read_arrays(directory / "item", make_abstract_arrays((3,), np.float32))
    assert restored["x"].tolist() == [0, 1, 2]
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("shape", "dtype", "expected_type"),
    [((3,), np.int32, r"int32\[3\]"), ((4,), np.float32, r"float32\[4\]")],
)
def test_read_arrays_rejects_other_dtype_or_shape(shape, dtype, expected_type, tmp_path):
    write_arrays(tmp_path / "item", {"x": jnp.full(3, 0.5)})
    with pytest.raises(UserError, match=rf"x is float32\[3\], expected {expected_type}"):
        read_arrays(tmp_path / "item", make_abstract_arrays(shape, dtype))


def test_read_arrays_rejects_checkpoint_that_orbax_saved_under_backslash(tmp_path):
    checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    checkpointer.save(tmp_path / "a\\b/item", {"x": jnp.zeros(3)})
    with pytest.raises(UserError, match="holds no arrays"):
        read_arrays(tmp_path / "a\\b/item", make_abstract_arrays((3,), np.float32))


def test_stored_dtypes_do_not_depend_on_precision():
    """A resumed run may change `--precision`, and a restore never casts."""
    float32_dtypes, bfloat16_dtypes = (
        [leaf.dtype for leaf in jax.tree.leaves(make_toy_loop(precision=x).get_abstract_inputs())]
        for x in ("float32", "bfloat16")
    )
    assert float32_dtypes == bfloat16_dtypes
