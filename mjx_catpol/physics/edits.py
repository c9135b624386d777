"""The model parameters that a task changes for each episode, packed into one vector."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.typing import ArrayLike

from mjx_catpol.backend.libraries import mjx
from mjx_catpol.errors import UserError

type RowValue = ArrayLike | Sequence[ArrayLike]

_EDITABLE_FIELDS = (
    "body_pos",
    "body_quat",
    "geom_pos",
    "geom_size",
    "site_pos",
    "site_size",
    "light_pos",
)


def get_object_id(model: mujoco.MjModel, kind: str, name: str) -> int:
    """Returns the id of the object `name` (`mj_name2id`), where `kind` is "body", "geom", etc.

    Raises:
      UserError: The model has no such object.
    """
    try:
        return int(getattr(model, kind)(name).id)
    except KeyError as error:
        raise UserError(f"the model has no {kind} called {name!r}") from error


class EditLayout:
    """The positions of the edited rows of `mjModel` in a packed vector.

    Attributes:
      rows: The (field, object id) of each edited row, in the vector's order.
      size: The length of the vector.
    """

    def __init__(self, model: mujoco.MjModel, edited: Sequence[tuple[str, str]]) -> None:
        self.rows: list[tuple[str, int]] = []
        self.size = 0
        self._slices: dict[tuple[str, str], slice] = {}
        for field, name in edited:
            if field not in _EDITABLE_FIELDS:
                editable = ", ".join(_EDITABLE_FIELDS)
                raise UserError(f"{field} cannot change per episode; {editable} can")
            width = getattr(model, field).shape[1]
            self.rows.append((field, get_object_id(model, field.split("_")[0], name)))
            self._slices[field, name] = slice(self.size, self.size + width)
            self.size += width

    def read_values(self, model: mujoco.MjModel) -> jax.Array:
        """Returns the rows' current values in `model`, packed."""
        values = [getattr(model, field)[row] for field, row in self.rows]
        return jnp.asarray(np.concatenate([np.zeros(0), *values]))

    def set_row(self, packed: jax.Array, field: str, name: str, value: RowValue) -> jax.Array:
        """Returns `packed` with the `field` of the object `name` set to `value`."""
        if (field, name) not in self._slices:
            raise UserError(f"add {(field, name)} to the task's `edited` to change it")
        row = jnp.asarray(value)
        if field == "body_quat":  # MuJoCo normalizes a body's orientation, and MJX does not.
            row = row / jnp.linalg.norm(row)
        return packed.at[self._slices[field, name]].set(row)

    def unpack_rows(self, packed: jax.Array) -> dict[tuple[str, int], jax.Array]:
        """Returns the value of each entry of `rows`."""
        slices = self._slices.values()
        return {row: packed[indices] for row, indices in zip(self.rows, slices, strict=True)}

    def apply_to_model(self, model: mjx.Model, packed: jax.Array) -> mjx.Model:
        """Returns `model` with the values of `packed`, except those that only the renderer uses."""
        for (field, row), value in self.unpack_rows(packed).items():
            if field != "light_pos":
                array = jnp.asarray(getattr(model, field)).at[row].set(value)
                model = model.replace(**{field: array})
        return model
