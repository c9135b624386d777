"""Generates small random models and states, over every feature that the physics supports."""

import mujoco
import numpy as np

BODY_COUNT = 3
# `contype` and `conaffinity` such that exactly the supported pairs collide.
COLLISION_MASKS = {
    "sphere": (2, 3),
    "capsule": (2, 3),
    "ellipsoid": (0, 3),
    "cylinder": (0, 3),
    "box": (0, 1),
}
FLAGS = """constraint equality frictionloss limit contact spring damper gravity clampctrl warmstart
    filterparent actuation refsafe midphase eulerdamp autoreset island"""
SITE_SENSORS = "touch accelerometer velocimeter gyro magnetometer rangefinder"
FRAME_SENSORS = """framepos framequat framexaxis frameyaxis framezaxis framelinvel frameangvel
    framelinacc frameangacc"""
MODEL_KINDS = ("spatial", "planar", "rk4")


def format_element(tag, *children, **attributes):
    """Returns an MJCF element, without the attributes that are None."""
    text = " ".join(
        f'{name}="{" ".join(map(str, np.ravel(value)))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return f"<{tag} {text}>{''.join(children)}</{tag}>\n"


class ModelGenerator:
    """Writes the MJCF of one model.

    A "planar" model has capsules in the xz plane that are parallel at `qpos0`, so many of its
    states are degenerate. An "rk4" model has only the features that RK4 supports.
    """

    def __init__(self, seed, kind):
        self._rng = np.random.default_rng(seed)
        self._is_planar, self._is_rk4 = kind == "planar", kind == "rk4"
        self._joint_types, self._tendons = {}, []
        self._has_spatial_tendons = self._sample_bool()
        self._has_wrapping = seed % 10 == 9  # It triples the time to compile.

    def generate_xml(self):
        body_xml = [[] for _ in range(BODY_COUNT + 1)]  # The children of each body, and the world.
        parents = [int(self._rng.integers(-1, body)) if body else -1 for body in range(BODY_COUNT)]
        contents = [self._generate_body(body, parent) for body, parent in enumerate(parents)]
        for body in reversed(range(BODY_COUNT)):
            attributes, children = contents[body]
            element = format_element("body", *children, *body_xml[body], **attributes)
            body_xml[parents[body]].append(element)
        tendons, actuators = self._generate_tendons(), self._generate_actuators()
        return format_element(
            "mujoco",
            format_element("compiler", angle="radian"),
            self._generate_option(),
            format_element("worldbody", *self._generate_world(), *body_xml[-1]),
            format_element("contact", self._generate_exclude()),
            format_element("tendon", *tendons),
            format_element("equality", *self._generate_equalities()),
            format_element("actuator", *actuators),
            format_element("sensor", *self._generate_sensors(len(actuators))),
        )

    def _sample_bool(self, probability=0.5):
        return self._rng.random() < probability

    def _sample_option(self, value, probability=0.5):
        return value if self._sample_bool(probability) else None

    def _sample_item(self, items):
        items = items.split() if isinstance(items, str) else list(items)
        return items[self._rng.integers(len(items))]

    def _sample_position(self, half_width=0.1):
        return self._rng.uniform(-half_width, half_width, 3) * [1, not self._is_planar, 1]

    def _sample_quaternion(self):
        return None if self._is_planar else self._rng.normal(size=4)

    def _sample_polynomial(self, scale):
        coefficients = self._rng.uniform(0, scale, 3)
        return self._sample_item([None, coefficients[:1], coefficients])

    def _sample_range(self):
        return self._rng.uniform(0.01, 0.3, 2) * [-1, 1] * self._sample_item([0.1, 1])

    def _sample_softness(self, suffix=""):
        uniform = self._rng.uniform
        standard, direct = uniform([0.002, 0.5], [0.05, 2]), -uniform([100, 1], [2000, 50])
        solimp = uniform([0.3, 0.3, 0.001, 0.1, 0.5], [1, 1, 0.3, 0.9, 4])
        solimp[2] *= self._sample_bool(0.85)
        return {
            f"solref{suffix}": self._sample_item([None, standard, standard, direct]),
            f"solimp{suffix}": self._sample_option(solimp, 0.7),
        }

    def _generate_option(self):
        uniform = self._rng.uniform
        flags = {flag: self._sample_option("disable", 0.07) for flag in FLAGS.split()}
        return format_element(
            "option",
            format_element("flag", energy=self._sample_option("enable"), **flags),
            timestep=uniform(0.001, 0.005),
            integrator="RK4" if self._is_rk4 else "Euler",
            cone=self._sample_item("pyramidal elliptic"),
            jacobian=self._sample_item("dense sparse"),
            impratio=self._sample_option(uniform(0.5, 10)),
            gravity=self._sample_option(uniform(-10, 10, 3)),
            magnetic=uniform(-1, 1, 3),
            density=self._sample_option(uniform(0, 100)),
            viscosity=self._sample_option(uniform(0, 0.5)),
            wind=self._sample_option(uniform(-2, 2, 3)),
            tolerance=1e-15,
            ls_tolerance=1e-6,
            ccd_tolerance=1e-12,
            ccd_iterations=1000,
        )

    def _generate_contact_parameters(self):
        return self._sample_softness() | {
            "condim": self._sample_item([1, 3, 3]),
            "priority": self._sample_option(1, 0.3),
            "friction": self._rng.uniform(0.1, 2),
        }

    def _generate_geom(self, geom_type, **attributes):
        contype, conaffinity = COLLISION_MASKS[geom_type]
        size = self._rng.uniform(0.03, 0.12, 3)
        return format_element(
            "geom",
            type=geom_type,
            size=size * [0.5, 2, 1] if geom_type == "capsule" else size,
            pos=self._sample_position(),
            quat=self._sample_quaternion(),
            contype=contype,
            conaffinity=conaffinity,
            rgba=self._sample_option([1, 1, 1, 0], 0.1),
            **self._generate_contact_parameters(),
            **attributes,
        )

    def _generate_site(self, name):
        return format_element(
            "site",
            name=name,
            type=self._sample_item(COLLISION_MASKS),
            size=self._rng.uniform(0.03, 0.2, 3),
            pos=self._sample_position(),
            quat=self._rng.normal(size=4),
        )

    def _generate_world(self):
        tilt = self._rng.uniform(-0.4, 0.4, 3) * (not self._is_planar)
        plane = {"type": "plane", "size": [1, 1, 1], "pos": [0, 0, -0.15], "euler": tilt}
        yield format_element("geom", **plane, conaffinity=0, **self._generate_contact_parameters())
        yield self._generate_geom("capsule")
        yield self._generate_site("anchor")
        wrap_type = self._sample_item("sphere cylinder")
        wrap = {"type": wrap_type, "size": [0.08, 0.2], "pos": [0, 0, 0.3], "euler": [1.5, 0, 0]}
        yield format_element("geom", name="wrap", contype=0, conaffinity=0, **wrap)
        yield format_element("site", name="side", pos=[0.1, 0, 0.35])
        yield format_element("site", name="top", pos=[0, 0.02, 0.6])

    def _generate_joint(self, name, joint_type, axis):
        self._joint_types[name] = joint_type
        is_free, is_scalar = joint_type == "free", joint_type in ("hinge", "slide")
        bounds = [0, self._rng.uniform(0.1, 1)] if joint_type == "ball" else self._sample_range()
        return format_element(
            "joint",
            name=name,
            type=joint_type,
            axis=axis,
            pos=None if is_free else self._sample_position(),
            range=None if is_free else self._sample_option(bounds),
            margin=self._sample_option(self._rng.uniform(0, 0.1)),
            ref=self._rng.uniform(-0.1, 0.1) if is_scalar else None,
            springref=self._rng.uniform(-0.3, 0.3) if is_scalar else None,
            stiffness=self._sample_polynomial(20),
            damping=self._sample_polynomial(1),
            armature=self._rng.uniform(0.01, 0.1),
            frictionloss=self._sample_option(self._rng.uniform(0, 2), 0.3),
            actuatorfrcrange=self._sample_option([-0.5, 1], 0.3 * is_scalar),
            actuatorgravcomp=self._sample_option("true", 0.3),
            **self._sample_softness("limit"),
            **self._sample_softness("friction"),
        )

    def _generate_body(self, body, parent):
        if self._is_planar:
            joints = [("slide", [1, 0, 0]), ("slide", [0, 0, 1]), ("hinge", [0, 1, 0])]
            joints, geom_types = joints[2 * (parent >= 0) :], ["capsule", "capsule", "sphere"]
        else:
            chains = ["hinge", "slide", "slide hinge", "hinge hinge"]
            if body and not self._is_rk4:  # The first body has a joint for tendons to use.
                chains += ["ball", "slide ball"] + ["free"] * 4 * (parent < 0)
            joints = [(x, self._rng.normal(size=3)) for x in self._sample_item(chains).split()]
            geom_types = [*COLLISION_MASKS, "capsule"]
        children = [self._generate_joint(f"joint{body}_{i}", *x) for i, x in enumerate(joints)]
        for i, geom_type in enumerate(self._rng.choice(geom_types, 2, replace=False)):
            children.append(self._generate_geom(geom_type, name=f"geom{body}_{i}"))
        mode = self._sample_item("fixed track trackcom targetbody targetbodycom")
        camera = {"mode": mode, "target": "body0", "pos": [0.5, -1, 0.3], "resolution": [3, 2]}
        children += [
            self._generate_site(f"site{body}"),
            format_element("camera", name=f"camera{body}", euler=[1.4, 0.1, 0], **camera),
        ]
        attributes = {
            "name": f"body{body}",
            "pos": self._sample_position(),
            "quat": self._sample_quaternion(),
            "gravcomp": self._sample_option(self._rng.uniform(0, 2), 0.3),
        }
        return attributes, children

    def _list_joints(self, *joint_types):
        return [name for name, x in self._joint_types.items() if x in joint_types]

    def _generate_exclude(self):
        return format_element("exclude", body1="body2", body2="body0") * self._sample_bool(0.2)

    def _generate_tendons(self):
        def format_site(name):
            return format_element("site", site=name)

        joints = self._rng.permutation(self._list_joints("hinge", "slide"))[:2]
        fixed_path = [format_element("joint", joint=x, coef=self._rng.normal()) for x in joints]
        paths = [("fixed", fixed_path)]
        if self._has_spatial_tendons:
            wrap = format_element("geom", geom="wrap", sidesite=self._sample_option("side"))
            pulley = format_element("pulley", divisor=2)
            branches = [*map(format_site, ("anchor", "site0")), pulley]
            branches += map(format_site, ("site1", "site2"))
            paths.append(("spatial", branches))
            if self._has_wrapping:
                paths.append(("spatial", [format_site("top"), wrap, format_site("site1")]))
        elements = []
        for index, (tag, path) in enumerate(paths):
            self._tendons.append(f"tendon{index}")
            is_cable = tag == "spatial" and self._sample_bool(0.3)
            springlength = np.sort(self._rng.uniform(0.01, 0.4, 2))
            elements.append(
                format_element(
                    tag,
                    *path,
                    name=self._tendons[-1],
                    range=self._sample_option(self._sample_range() + 0.4 * (tag == "spatial")),
                    margin=self._sample_option(self._rng.uniform(0, 0.1)),
                    springlength=[0, 0.3] if is_cable else self._sample_option(springlength),
                    stiffness=20 if is_cable else self._sample_polynomial(20),
                    damping=1 if is_cable else self._sample_polynomial(1),
                    armature=self._sample_option(0.1, 0.4 * (index < 2)),
                    frictionloss=self._sample_option(self._rng.uniform(0, 2), 0.3),
                    actuatorfrcrange=self._sample_option([-0.5, 1], 0.3),
                    **self._sample_softness("limit"),
                    **self._sample_softness("friction"),
                )
            )
        return elements

    def _generate_equalities(self):
        for tag, names in (
            ("joint", self._list_joints("hinge", "slide")),
            ("tendon", self._tendons),
        ):
            first, second, *_ = [*self._rng.permutation(names), None]
            if self._sample_bool(0.7):
                yield format_element(
                    tag,
                    **{f"{tag}1": first, f"{tag}2": self._sample_option(second, 0.7)},
                    polycoef=self._rng.uniform(-0.5, 0.5, 5),
                    active=self._sample_option("false", 0.15),
                    **self._sample_softness(),
                )

    def _generate_actuators(self):
        uniform = self._rng.uniform
        transmissions = [
            {"joint": self._sample_item(self._joint_types)},
            {"jointinparent": self._sample_item(self._joint_types)},
            {"tendon": self._sample_item(self._tendons)},
            {"site": "site1", "refsite": self._sample_item([None, "anchor", "site0"])},
        ]
        elements = []
        for index, transmission in enumerate(transmissions):
            dyntype = (
                "none"
                if self._is_rk4
                else self._sample_item("none integrator filter filterexact muscle")
            )
            attributes = {
                "name": f"actuator{index}",
                "ctrlrange": uniform(0.5, 2, 2) * [-1, 1],
                "forcerange": self._sample_option([-1, 0.5], 0.3),
                "gear": uniform(-2, 2, 6),
            } | transmission
            if dyntype == "muscle" and "site" not in transmission:
                elements.append(
                    format_element("muscle", lengthrange=[-1, 1], force=5, **attributes)
                )
                continue
            is_servo = self._sample_bool(0.3)
            elements.append(
                format_element(
                    "general",
                    dyntype=dyntype,
                    dynprm=uniform(0.01, 0.1, 3),
                    gaintype="fixed" if is_servo else self._sample_item("fixed affine"),
                    gainprm=[3] if is_servo else uniform(-2, 2, 3),
                    biastype="affine" if is_servo else self._sample_item("none affine"),
                    biasprm=[0, -3, -0.1] if is_servo else uniform(-2, 2, 3),
                    actrange=self._sample_option([-0.3, 0.3], 0.5 * (dyntype != "none")),
                    **attributes,
                )
            )
        return elements

    def _generate_sensors(self, actuator_count):
        def format_sensor(tag, **attributes):
            has_cutoff = not tag.endswith(("quat", "axis")) and self._sample_bool(0.2)
            return format_element(tag, cutoff=0.3 if has_cutoff else None, **attributes)

        def sample_frame(prefix):
            kind = self._sample_item("body xbody geom site camera")
            name = kind.removeprefix("x") + str(self._rng.integers(BODY_COUNT))
            return {f"{prefix}type": kind, f"{prefix}name": name + "_0" * (kind == "geom")}

        sites = [f"site{body}" for body in range(BODY_COUNT)]
        for tag in SITE_SENSORS.split() + ["force", "torque"] * (not self._has_spatial_tendons):
            for site in [*sites, "anchor"] if tag in ("touch", "rangefinder") else ["site2"]:
                yield format_sensor(tag, site=site)
        for tag in FRAME_SENSORS.split():
            has_reference = not tag.endswith("acc") and self._sample_bool()
            reference = sample_frame("ref") if has_reference else {}
            yield format_sensor(tag, **sample_frame("obj"), **reference)
        for tag in ("jointpos", "jointvel", "jointactuatorfrc"):
            yield format_sensor(tag, joint=self._sample_item(self._list_joints("hinge", "slide")))
        for joint in self._list_joints("ball"):
            yield from (format_sensor(tag, joint=joint) for tag in ("ballquat", "ballangvel"))
        for tag in ("tendonpos", "tendonvel", "tendonactuatorfrc"):
            yield format_sensor(tag, tendon=self._sample_item(self._tendons))
        for tag in ("actuatorpos", "actuatorvel", "actuatorfrc"):
            yield format_sensor(tag, actuator=f"actuator{self._rng.integers(actuator_count)}")
        for tag in ("subtreecom", "subtreelinvel", "subtreeangmom"):
            yield format_sensor(tag, body=f"body{self._rng.integers(BODY_COUNT)}")
        yield format_sensor("camprojection", site="site0", camera="camera1")
        yield format_sensor("clock")


def generate_model(seed, kind):
    """Returns a random model of one of `MODEL_KINDS`."""
    return mujoco.MjModel.from_xml_string(ModelGenerator(seed, kind).generate_xml())


def randomize_state(rng, model, data):
    """Sets a state at any depth of penetration. In a quarter of them, no joint is rotated."""
    mujoco.mj_resetData(model, data)
    joint_types = model.jnt_type[model.dof_jntid]
    is_translation = joint_types == int(mujoco.mjtJoint.mjJNT_SLIDE)
    dof_offsets = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    is_translation |= (joint_types == int(mujoco.mjtJoint.mjJNT_FREE)) & (dof_offsets < 3)
    rotation_scale = rng.choice([0, 0.1, 1, 2])
    displacement = rng.normal(0, np.where(is_translation, 0.08, rotation_scale))
    mujoco.mj_integratePos(model, data.qpos, displacement, 1)
    data.qvel[:] = rng.normal(0, 1, model.nv)
    data.act[:] = rng.uniform(-0.3, 0.3, model.na)
