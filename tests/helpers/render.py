"""Models, poses and comparisons for tests of the renderer."""

import mujoco
import numpy as np

# Every geom type, camera mode and light type, with transparency, tendons and three planes.
ALL_FEATURES_XML = """
<mujoco>
  <statistic extent="2"/>
  <visual><quality shadowsize="2048"/></visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1=".4 .6 .8" rgb2=".2 0 0" width="256"
             mark="random" markrgb="1 1 0"/>
    <texture name="checker" type="2d" builtin="checker" rgb1=".1 .2 .5" rgb2=".5 .4 .1"
             mark="cross" markrgb="0 1 0" width="50" height="34"/>
    <material name="floor" texture="checker" texrepeat="3 2" reflectance=".3"/>
    <material name="emissive" rgba=".2 .7 .3 1" emission=".3" specular=".9" shininess=".15"/>
  </asset>
  <worldbody>
    <light name="spot" pos=".5 -.5 3" dir="-.2 .2 -1" diffuse=".7 .5 .4" attenuation=".6 .1 .02"/>
    <light pos="-1 0 3" dir=".4 .1 -1" directional="true" diffuse=".2 .3 .4" ambient=".1 .1 .1"/>
    <geom type="plane" size="1.5 1.2 .2" material="floor"/>
    <geom type="plane" size="1 .2 .1" pos="0 1.3 .2" zaxis="0 -1 0" rgba=".6 .6 .2 1"/>
    <geom type="plane" size=".4 .2 .1" pos="0 1.35 .6" zaxis="0 -1 0" rgba="1 1 1 .4"/>
    <geom name="cylinder" type="cylinder" size=".15 .15" pos=".4 .1 .15" rgba=".8 .8 .8 1"/>
    <geom type="sphere" size=".5" group="3"/>
    <site name="anchor" pos="-.7 0 1.1" size=".04" type="box"/>
    <camera name="fixed" pos="0 -2.6 1.6" xyaxes="1 0 0 0 .4 1"/>
    <camera name="target" pos="2 -1.5 1.2" mode="targetbody" target="arm"/>
    <camera name="target_com" pos="-2 -1.5 .8" mode="targetbodycom" target="base"/>
    <camera name="below" pos="0 -2.2 -.9" xyaxes="1 0 0 0 -.55 1"/>
    <body name="base" pos="0 0 .6">
      <joint type="slide" axis="1 0 0"/>
      <joint type="ball"/>
      <geom type="box" size=".2 .12 .08" rgba=".8 .3 .2 1"/>
      <geom type="ellipsoid" size=".1 .25 .06" pos="0 0 .2" material="emissive"/>
      <site name="attachment" pos="-.2 0 0" size=".03"/>
      <camera name="track" pos="0 -2.2 1" xyaxes="1 0 0 0 .5 1" mode="track"/>
      <camera name="attached" pos="0 -1.6 .6" xyaxes="1 0 0 0 .4 1" fovy="70"/>
      <body name="arm" pos=".2 0 0">
        <joint axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 .4 0 .1" size=".05" rgba=".7 .5 .3 1"/>
        <site name="tip" pos=".4 0 .1" size=".07 .09" type="cylinder" rgba=".2 .3 .9 1"/>
      </body>
    </body>
    <body name="transparent" pos="-.3 -.6 .3">
      <geom name="sphere" type="sphere" size=".22" rgba="1 .1 .1 .4"/>
      <geom type="box" size=".15 .05 .2" pos=".2 -.3 0" rgba=".1 1 1 .3"/>
    </body>
  </worldbody>
  <tendon>
    <spatial range="0 .8" width=".015"><site site="anchor"/><site site="attachment"/></spatial>
    <spatial width=".015" rgba="1 1 0 1"><site site="anchor"/><site site="tip"/></spatial>
  </tendon>
</mujoco>
"""

# A minimal model. The placeholder takes additional children of <mujoco>.
PENDULUM_XML = """
<mujoco>
  <worldbody>
    <camera name="side" pos="0 -2 .8" xyaxes="1 0 0 0 .2 1"/>
    <body pos="0 0 .6">
      <joint name="hinge" axis="0 1 0"/>
      <geom type="capsule" fromto="0 0 0 .5 0 0" size=".08" rgba=".9 .6 .3 1"/>
    </body>
  </worldbody>
  {}
</mujoco>
"""
FLOOR_AND_LIGHT_XML = """
<asset><material name="mirror" reflectance=".3"/></asset>
<worldbody><light pos="0 0 3"/><geom type="plane" size="1 1 .1" material="mirror"/></worldbody>
"""


def make_pendulum_model(extra_xml=FLOOR_AND_LIGHT_XML):
    return mujoco.MjModel.from_xml_string(PENDULUM_XML.format(extra_xml))


def randomize_qpos(model, data, rng, stddev=0.4):
    mujoco.mj_resetData(model, data)
    mujoco.mj_integratePos(model, data.qpos, rng.normal(size=model.nv), stddev)
    mujoco.mj_forward(model, data)


def sample_poses(model, count):
    """Returns xpos [count, nbody, 3] and xquat [count, nbody, 4]."""
    data, rng, poses = mujoco.MjData(model), np.random.default_rng(0), []
    for _ in range(count):
        randomize_qpos(model, data, rng)
        poses.append((data.xpos.astype(np.float32), data.xquat.astype(np.float32)))
    return tuple(map(np.stack, zip(*poses, strict=True)))


def assert_frames_agree(actual, expected):
    """Allows only rounding, which changes a channel by 1 or moves a sample across an edge.

    XLA and the kernels differ by 1 in up to 1.6% of the pixels of `ALL_FEATURES_XML`.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors = np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max(-1)
    np.testing.assert_array_less([np.mean(errors > 0), np.mean(errors > 1)], [2e-2, 5e-4])
