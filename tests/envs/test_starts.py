"""The samplers of initial states, on joints that no task of the suite has."""

import jax
import numpy as np
from scipy import stats

from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Physics
from tests.helpers.physics import make_model


def test_random_joints_samples_ball_joints_as_dm_control():
    physics = Physics(
        make_model("""<body><joint type="ball" range="0 60"/><geom size=".1"/></body>
            <body><joint type="ball"/><geom size=".1"/></body>""")
    )
    sample_qpos = jax.jit(jax.vmap(lambda key: random_joints(physics, key).qpos))
    qpos = np.asarray(sample_qpos(jax.random.split(jax.random.key(0), 1000)))
    limited, unlimited = qpos[:, 1:5], qpos[:, 5:]
    np.testing.assert_allclose(np.linalg.norm([limited, unlimited], axis=2), 1, atol=1e-6)
    angle = 2 * np.arctan2(np.linalg.norm(limited[:, 1:], axis=1), limited[:, 0])
    assert stats.kstest(angle, stats.uniform(0, np.pi / 3).cdf).pvalue > 0.01
    assert stats.kstest(unlimited[:, 0], stats.semicircular.cdf).pvalue > 0.01
