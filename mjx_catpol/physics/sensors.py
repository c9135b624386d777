"""The stages of `sensordata`: MJX's sensors, with this package's rangefinders and touch sensors.

Each function returns [nsensordata], with zeros for the sensors of other stages.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.backend.libraries import mjx
from mjx_catpol.physics import mjx_adapter
from mjx_catpol.physics.rays import compute_ray_distance
from mjx_catpol.physics.state import ContactForces

_ACTUATOR_VELOCITY = int(mujoco.mjtSensor.mjSENS_ACTUATORVEL)
_RANGEFINDER = int(mujoco.mjtSensor.mjSENS_RANGEFINDER)
_TOUCH = int(mujoco.mjtSensor.mjSENS_TOUCH)


def compute_position_sensors(
    mj_model: mujoco.MjModel, model: mjx.Model, data: mjx.Data
) -> jax.Array:
    """Returns the position stage (`mj_sensorPos`)."""
    sensordata = mjx.sensor_pos(_disable_sensors(model, _RANGEFINDER), data).sensordata
    measure_range = functools.partial(_measure_range, mj_model, model, data)
    return _write_site_sensors(mj_model, sensordata, _RANGEFINDER, measure_range)


def compute_velocity_sensors(model: mjx.Model, data: mjx.Data) -> jax.Array:
    """Returns the velocity stage (`mj_sensorVel`)."""
    if model.opt.disableflags & mjx.DisableBit.ACTUATION:  # MuJoCo then leaves these at zero.
        model = _disable_sensors(model, _ACTUATOR_VELOCITY)
    return mjx.sensor_vel(model, data).sensordata


def compute_acceleration_sensors(
    mj_model: mujoco.MjModel, model: mjx.Model, data: mjx.Data, contacts: ContactForces
) -> jax.Array:
    """Returns the acceleration stage (`mj_sensorAcc`), from the forces in `data` and `contacts`."""
    sensor_inputs = mjx_adapter.set_contact_forces(_disable_sensors(model, _TOUCH), data, contacts)
    measure_touch = functools.partial(_measure_touch, model, data, contacts)
    sensordata = mjx.sensor_acc(*sensor_inputs).sensordata
    return _write_site_sensors(mj_model, sensordata, _TOUCH, measure_touch)


def _disable_sensors(model: mjx.Model, sensor_type: int) -> mjx.Model:
    stage = np.where(
        model.sensor_type == sensor_type, int(mujoco.mjtStage.mjSTAGE_NONE), model.sensor_needstage
    )
    return model.replace(sensor_needstage=stage)


def _write_site_sensors(
    model: mujoco.MjModel,
    sensordata: jax.Array,
    sensor_type: int,
    measure_sites: Callable[[np.ndarray], jax.Array],
) -> jax.Array:
    """Sets the scalar sensors of one type, whose values [N] are a function of their sites [N]."""
    sensors = np.flatnonzero(model.sensor_type == sensor_type)
    if not len(sensors):
        return sensordata
    cutoff = np.where(model.sensor_cutoff[sensors] > 0, model.sensor_cutoff[sensors], np.inf)
    values = jnp.clip(measure_sites(model.sensor_objid[sensors]), -cutoff, cutoff)
    return sensordata.at[model.sensor_adr[sensors]].set(values)


def _measure_range(
    mj_model: mujoco.MjModel, model: mjx.Model, data: mjx.Data, sites: np.ndarray
) -> jax.Array:
    """Returns the distance along each site's z axis to the nearest visible geom, or -1."""
    material_alpha = np.array([*mj_model.mat_rgba[:, 3], 0])[mj_model.geom_matid]
    is_visible = np.where(mj_model.geom_matid < 0, mj_model.geom_rgba[:, 3], material_alpha) != 0
    origins, directions = data.site_xpos[sites], data.site_xmat[sites, :, 2]
    nearest = jnp.full(len(sites), jnp.inf)
    for geom_type in np.unique(model.geom_type[is_visible]):
        geoms = np.flatnonzero(is_visible & (model.geom_type == geom_type))
        intersect = functools.partial(compute_ray_distance, geom_type)
        intersect_all = jax.vmap(
            jax.vmap(intersect, (None, None, None, 0, 0)), (0, 0, 0, None, None)
        )
        shapes = model.geom_size[geoms], data.geom_xpos[geoms], data.geom_xmat[geoms]
        distances = intersect_all(*shapes, origins, directions)  # [geoms, sites]
        is_own_body = model.geom_bodyid[geoms, None] == model.site_bodyid[sites]
        nearest = jnp.minimum(nearest, jnp.where(is_own_body, jnp.inf, distances).min(0))
    return jnp.where(nearest < jnp.inf, nearest, -1)


def _measure_touch(
    model: mjx.Model, data: mjx.Data, contacts: ContactForces, sites: np.ndarray
) -> jax.Array:
    """Sums the normal forces on each site's body whose outward rays intersect the site."""
    if not len(contacts.force):
        return jnp.zeros(len(sites))
    first_body, second_body = jnp.asarray(model.geom_bodyid)[contacts.geoms].T

    def measure_site(site: int) -> jax.Array:
        body = model.site_bodyid[site]
        directions = contacts.frame[:, 0] * jnp.where(second_body == body, -1, 1)[:, None]
        shape = model.site_size[site], data.site_xpos[site], data.site_xmat[site]
        intersect = functools.partial(compute_ray_distance, model.site_type[site], *shape)
        is_hit = jax.vmap(intersect)(contacts.pos, directions) < jnp.inf
        is_on_body = (first_body == body) | (second_body == body)
        return jnp.where(is_on_body & is_hit, contacts.force[:, 0], 0).sum()

    return jnp.stack([measure_site(site) for site in sites])
