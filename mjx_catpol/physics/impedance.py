"""The softness of a constraint, from its `solref` and `solimp` (`mj_makeImpedance`)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

type Parameter = jax.Array | np.ndarray | float


class Softness(NamedTuple):
    """The parameters of N constraints. Each is [N], or broadcasts against their distances."""

    stiffness: Parameter  # K of `efc_KBIP`
    damping: Parameter  # B of `efc_KBIP`
    dmin: Parameter  # the impedance at zero distance
    dmax: Parameter  # the impedance from a distance of `width`
    width: Parameter
    midpoint: Parameter
    power: Parameter

    def compute_impedance(self, distance: jax.Array) -> jax.Array:
        """Returns the `solimp` sigmoid at `distance`, the violation of the constraint."""
        midpoint, power = self.midpoint, self.power
        fraction = jnp.minimum(jnp.abs(distance) / self.width, 1)
        below_midpoint = midpoint * (fraction / midpoint) ** power
        above_midpoint = 1 - (1 - midpoint) * ((1 - fraction) / (1 - midpoint)) ** power
        weight = jnp.where(fraction <= midpoint, below_midpoint, above_midpoint)
        return weight * (self.dmax - self.dmin) + self.dmin


def make_softness(option: mujoco.MjOption, solref: np.ndarray, solimp: np.ndarray) -> Softness:
    """Returns the parameters of `solref` [N, 2] and `solimp` [N, 5], clamped as in MuJoCo."""
    dmin, dmax, midpoint = solimp[:, [0, 1, 3]].clip(mujoco.mjMINIMP, mujoco.mjMAXIMP).T
    is_direct = solref[:, 0] <= 0  # (-stiffness, -damping), not (timeconst, dampratio)
    timeconst, dampratio = np.where(is_direct, 1, solref.T)
    if not option.disableflags & mujoco.mjtDisableBit.mjDSBL_REFSAFE:
        timeconst = np.maximum(timeconst, 2 * option.timestep)
    is_constant = solimp[:, 2] <= mujoco.mjMINVAL
    return Softness(
        stiffness=np.where(is_direct, -solref[:, 0], (timeconst * dampratio) ** -2) / dmax**2,
        damping=np.where(is_direct, -solref[:, 1], 2 / timeconst) / dmax,
        dmin=np.where(is_constant, (dmin + dmax) / 2, dmin),
        dmax=np.where(is_constant, (dmin + dmax) / 2, dmax),
        width=np.where(is_constant, 1, solimp[:, 2]),
        midpoint=midpoint,
        power=np.maximum(solimp[:, 4], 1),
    )
