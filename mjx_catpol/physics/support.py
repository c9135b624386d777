"""The model features that are simulated as MuJoCo simulates them. Any other is refused by name.

The tables list what is supported, so a field, option or enum value that a new MuJoCo release adds
is refused as soon as a model uses it.
"""

import collections
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from mjx_catpol.errors import UserError
from mjx_catpol.physics.collision.colliders import get_collider, get_geom_type_name
from mjx_catpol.physics.rays import SUPPORTED_GEOM_TYPES

# The arrays of `mjModel` that may have any value: those that are simulated, derived from them or
# without effect on `mj_step`. Any other array must be empty or neutral.
_FIELD_SUFFIXES = {
    "body": """parentid rootid weldid jntnum jntadr dofnum dofadr treeid geomnum geomadr simple
        sameframe pos quat ipos iquat mass subtreemass inertia invweight0 gravcomp margin user
        contype conaffinity bvhadr bvhnum""",
    "jnt": """type qposadr dofadr bodyid group limited actfrclimited actgravcomp solref solimp pos
        axis stiffness stiffnesspoly range actfrcrange margin user""",
    "dof": """bodyid jntid parentid treeid Madr simplenum solref solimp frictionloss armature
        damping dampingpoly invweight0 M0 length""",
    "tree": "bodyadr bodynum dofadr dofnum sleep_policy",
    # `_check_geom_pair` restricts the last four for geoms that collide.
    "geom": """type contype conaffinity condim bodyid dataid matid group priority sameframe
        castshadow solref solimp size aabb rbound pos quat friction user rgba
        margin gap surfacevel adhesion""",
    "site": "type bodyid dataid matid group sameframe size pos quat user rgba",
    "exclude": "signature",
    "eq": "type obj1id obj2id objtype active0 solref solimp data",
    "tendon": """type tensionref adr num matid group treenum treeid limited actfrclimited width
        solref_lim solimp_lim solref_fri solimp_fri range actfrcrange margin stiffness
        stiffnesspoly damping dampingpoly armature frictionloss lengthspring length0 invweight0
        user rgba""",
    "wrap": "type objid prm",
    "actuator": """trntype dyntype gaintype biastype ctrladr ctrlnum ctrlspec outadr outnum actadr
        actnum trnid dynprm gainprm biasprm actlimited actrange group user forcelimited forcerange
        ctrllimited ctrlrange gear acc0 length0 lengthrange""",
    "sensor": """type datatype needstage objtype objid reftype refid intprm dim adr cutoff noise
        user""",
}
_SUPPORTED_FIELDS = {
    "qpos0",
    "qpos_spring",
    *(f"{prefix}_{x}" for prefix, suffixes in _FIELD_SUFFIXES.items() for x in suffixes.split()),
}
# Rendering, assets, names, user data and index structures.
_IGNORED_FIELD_PATTERNS = """cam_* light_* tex_* mat_* skin_* mesh_* hfield_* name_* names_map key_*
    numeric_* text_* tuple_* bvh_* oct_* ten_J_* B_* M_* D_* map?2?"""
# The features that own several fields, or whose MJCF name is not evident from the field's.
_FEATURE_NAMES = {
    "pair_*": "explicit contact pairs",
    "flex*": "flexes",
    "efm*": "flexes",
    "*plugin*": "plugins",
    "body_mocapid": "mocap bodies",
    "geom_fluid": "the ellipsoid fluid model",
    "*cap*": "capstan friction",
    "tendon_slipadr": "capstan friction",
    "*_plasticadr": "springyield",
    "*_springyield": "springyield",
    "*_actuatorid": "actuator damping or armature",
    "actuator_damping*": "actuator damping or armature",
    "actuator_armature": "actuator damping or armature",
    "actuator_history*": "actuator history",
    "sensor_history*": "sensor history",
}

# The supported values of each enum field, without the prefix of their names.
_SUPPORTED_VALUES: dict[str, tuple[str, Any, str]] = {
    "opt.integrator": ("integrator", mujoco.mjtIntegrator, "EULER RK4"),
    "opt.cone": ("cone", mujoco.mjtCone, "PYRAMIDAL ELLIPTIC"),
    "opt.solver": ("solver", mujoco.mjtSolver, "NEWTON"),
    "jnt_type": ("joint", mujoco.mjtJoint, "FREE BALL SLIDE HINGE"),
    # MJX's connect and weld constraints diverge from MuJoCo's when the bodies rotate.
    "eq_type": ("equality", mujoco.mjtEq, "JOINT TENDON"),
    "tendon_type": ("tendon", mujoco.mjtTendon, "FIXED SPATIAL"),
    "wrap_type": ("tendon path element", mujoco.mjtWrap, "JOINT PULLEY SITE SPHERE CYLINDER"),
    "actuator_trntype": ("transmission", mujoco.mjtTrn, "JOINT JOINTINPARENT TENDON SITE"),
    "actuator_dyntype": ("dyntype", mujoco.mjtDyn, "NONE INTEGRATOR FILTER FILTEREXACT MUSCLE"),
    "actuator_gaintype": ("gaintype", mujoco.mjtGain, "FIXED AFFINE MUSCLE"),
    "actuator_biastype": ("biastype", mujoco.mjtBias, "NONE AFFINE MUSCLE"),
    "sensor_type": (
        "sensor",
        mujoco.mjtSensor,
        """TOUCH ACCELEROMETER VELOCIMETER GYRO FORCE TORQUE MAGNETOMETER RANGEFINDER CAMPROJECTION
        JOINTPOS JOINTVEL TENDONPOS TENDONVEL ACTUATORPOS ACTUATORVEL ACTUATORFRC JOINTACTFRC
        TENDONACTFRC BALLQUAT BALLANGVEL FRAMEPOS FRAMEQUAT FRAMEXAXIS FRAMEYAXIS FRAMEZAXIS
        FRAMELINVEL FRAMEANGVEL FRAMELINACC FRAMEANGACC SUBTREECOM SUBTREELINVEL SUBTREEANGMOM
        CLOCK""",
    ),
}
_SUPPORTED_FLAGS: dict[str, tuple[str, Any, str]] = {
    "disableflags": (
        "disable",
        mujoco.mjtDisableBit,
        """CONSTRAINT EQUALITY FRICTIONLOSS LIMIT CONTACT SPRING DAMPER GRAVITY CLAMPCTRL WARMSTART
        FILTERPARENT ACTUATION REFSAFE MIDPHASE EULERDAMP AUTORESET ISLAND NATIVECCD MULTICCD""",
    ),
    "enableflags": ("enable", mujoco.mjtEnableBit, "ENERGY"),
}
# The options that may have any value. Any other must have MuJoCo's default.
_SUPPORTED_OPTIONS = """timestep impratio gravity wind magnetic density viscosity jacobian
    integrator cone solver disableflags enableflags noslip_tolerance sleep_tolerance o_margin
    o_solref o_solimp o_friction sdf_initpoints sdf_iterations"""
# This package iterates to convergence, which MuJoCo does only within these ranges.
_OPTION_RANGES = {
    "iterations": (50, np.inf),
    "ls_iterations": (20, np.inf),
    "tolerance": (0, 1e-8),
    "ls_tolerance": (0, 0.01),
    "ccd_iterations": (35, np.inf),
    "ccd_tolerance": (0, 1e-6),
}
_OBJECT_KINDS = {"jnt": "joint", "dof": "dof", "eq": "equality"} | {
    kind: kind for kind in ("body", "geom", "site", "tendon", "actuator", "sensor")
}
_MAX_LISTED_OBJECTS = 3
_DISABLE = mujoco.mjtDisableBit
_SENSOR = mujoco.mjtSensor

type _Finding = tuple[str, str]  # A feature, and the object that uses it, which may be empty.


def check_model(model: mujoco.MjModel, geom_pairs: Sequence[tuple[int, int]]) -> None:
    """Checks `model`, in which `geom_pairs` can collide.

    Raises:
      UserError: The model uses unsupported features. The message names all of them.
    """
    objects_by_feature = collections.defaultdict[str, dict[str, None]](dict)
    for feature, description in (
        *_check_fields(model),
        *_check_options(model.opt),
        *_check_enums(model),
        *_check_combinations(model),
        *_check_sensors(model),
        *(finding for pair in geom_pairs for finding in _check_geom_pair(model, *pair)),
    ):
        objects_by_feature[feature].update({description: None} if description else {})
    descriptions = []
    for feature, objects in objects_by_feature.items():
        listed = [*objects][:_MAX_LISTED_OBJECTS]
        if len(objects) > len(listed):
            listed.append(f"{len(objects) - len(listed)} more")
        descriptions.append(f"{feature} ({', '.join(listed)})" if listed else feature)
    if descriptions:
        raise UserError(f"the physics does not support {'; '.join(descriptions)}")


def _describe_object(model: mujoco.MjModel, prefix: str, index: int) -> str:
    """Returns the object of row `index` of the fields that start with `prefix`, or ""."""
    kind = _OBJECT_KINDS.get(prefix)
    if kind == "dof":
        kind, index = "joint", model.dof_jntid[index]
    return f"{kind} {getattr(model, kind)(index).name or int(index)!r}" if kind else ""


def _report_rows(model: mujoco.MjModel, feature: str, field: str, mask: Any) -> Iterator[_Finding]:
    """Yields a finding for each row of `field` that `mask` selects."""
    for index in np.flatnonzero(mask).tolist():
        yield feature, _describe_object(model, field.split("_")[0], index)


def _list_attributes(struct: object) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def _find_pattern(name: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)), None)


def _check_fields(model: mujoco.MjModel) -> Iterator[_Finding]:
    for field, array in _list_attributes(model).items():
        if (
            isinstance(array, np.ndarray)
            and array.size
            and field not in _SUPPORTED_FIELDS
            and not _find_pattern(field, _IGNORED_FIELD_PATTERNS.split())
        ):
            is_index = array.dtype.kind == "i" and field.endswith(("id", "adr", "plugin"))
            neutral = -1 if is_index else 0
            is_used = (array.reshape(len(array), -1) != neutral).any(1)
            pattern = _find_pattern(field, _FEATURE_NAMES)
            feature = _FEATURE_NAMES[pattern] if pattern else field
            yield from _report_rows(model, feature, field, is_used)


def _check_options(option: mujoco.MjOption) -> Iterator[_Finding]:
    defaults = _list_attributes(mujoco.MjOption())
    for name, value in _list_attributes(option).items():
        if name in _OPTION_RANGES:
            minimum, maximum = _OPTION_RANGES[name]
            if not minimum <= value <= maximum:
                bound = f"at least {minimum}" if value < minimum else f"at most {maximum}"
                yield f"option {name}={value}, which must be {bound} for MuJoCo to converge", ""
        elif name not in _SUPPORTED_OPTIONS.split() and not np.array_equal(value, defaults[name]):
            yield f"option {name}={value}", ""
    for field, (setting, enum, supported) in _SUPPORTED_FLAGS.items():
        for bit in range(32):
            name = _get_enum_name(enum, 1 << bit)
            if getattr(option, field) >> bit & 1 and name not in supported.split():
                yield f'flag {name.lower()}="{setting}"', ""


def _get_enum_name(enum: Any, value: int) -> str:
    """Returns the name of `value` without its prefix, such as "EULER" for `mjINT_EULER`."""
    names = (name.partition("_")[2] for name, x in enum.__members__.items() if int(x) == value)
    return next(filter(None, names), str(value))


def _check_enums(model: mujoco.MjModel) -> Iterator[_Finding]:
    for path, (noun, enum, supported) in _SUPPORTED_VALUES.items():
        struct, _, field = path.rpartition(".")
        values = np.atleast_1d(getattr(model.opt if struct else model, field))
        for value in np.unique(values):
            if (name := _get_enum_name(enum, value)) not in supported.split():
                yield from _report_rows(model, f"the {name.lower()} {noun}", field, values == value)


def _check_combinations(model: mujoco.MjModel) -> Iterator[_Finding]:
    """Yields the unsupported uses of supported fields."""
    is_rk4 = model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
    if is_rk4 and (model.nq != model.nv or model.na):
        yield "RK4 with free joints, ball joints or activations", ""
    if not model.nu:
        yield "a model without actuators", ""
    is_unlimited = ~np.array([*model.actuator_ctrllimited, True], bool)[model.actuator_ctrladr]
    is_cable = (
        (model.tendon_type == int(mujoco.mjtTendon.mjTENDON_SPATIAL))
        & (model.tendon_lengthspring[:, 0] == 0)
        & (model.tendon_lengthspring[:, 1] > 0)
    )
    has_polynomial = model.tendon_stiffnesspoly.any(1) | model.tendon_dampingpoly.any(1)
    for feature, prefix, mask in (
        ("actuators without a ctrlrange", "actuator", is_unlimited),
        ("actuators without exactly one control", "actuator", model.actuator_ctrlnum != 1),
        ("actuators with several activations", "actuator", model.actuator_actnum > 1),
        ("cables with polynomial stiffness or damping", "tendon", is_cable & has_polynomial),
    ):
        yield from _report_rows(model, feature, prefix, mask)
    for field in sorted(field for field in _SUPPORTED_FIELDS if "solref" in field):
        solref = getattr(model, field)
        is_mixed = (solref[:, 0] > 0) != (solref[:, 1] > 0)
        yield from _report_rows(model, "a solref with one positive value", field, is_mixed)
    yield from _check_tendon_wrapping(model)


def _check_tendon_wrapping(model: mujoco.MjModel) -> Iterator[_Finding]:
    geom_types = [int(mujoco.mjtWrap.mjWRAP_SPHERE), int(mujoco.mjtWrap.mjWRAP_CYLINDER)]
    is_geom = np.isin(model.wrap_type, geom_types)
    for wrap in np.flatnonzero(is_geom):
        tendon = np.searchsorted(model.tendon_adr, wrap, side="right") - 1
        description = _describe_object(model, "tendon", int(tendon))
        if is_geom[wrap - 1]:
            yield "wrapping around consecutive geoms", description
        # MJX wraps inside a geom only approximately, and compares the two local positions.
        geom, site = model.wrap_objid[wrap], round(model.wrap_prm[wrap])
        if site >= 0 and (
            model.site_bodyid[site] != model.geom_bodyid[geom]
            or np.linalg.norm(model.site_pos[site] - model.geom_pos[geom])
            < model.geom_size[geom, 0]
        ):
            yield "a sidesite inside its geom or on another body", description


def _check_sensors(model: mujoco.MjModel) -> Iterator[_Finding]:
    has_spatial_tendon = int(mujoco.mjtTendon.mjTENDON_SPATIAL) in model.tendon_type
    for sensor in range(model.nsensor):
        description = _describe_object(model, "sensor", sensor)
        object_id, reference_id = model.sensor_objid[sensor], model.sensor_refid[sensor]
        match _SENSOR(model.sensor_type[sensor]):
            case _SENSOR.mjSENS_FORCE | _SENSOR.mjSENS_TORQUE if has_spatial_tendon:
                yield "force and torque sensors in a model with spatial tendons", description
            case _SENSOR.mjSENS_TOUCH if model.site_type[object_id] not in SUPPORTED_GEOM_TYPES:
                type_name = get_geom_type_name(model.site_type[object_id])
                yield f"touch sensors on {type_name} sites", description
            case _SENSOR.mjSENS_RANGEFINDER:
                is_on_site = model.sensor_objtype[sensor] == int(mujoco.mjtObj.mjOBJ_SITE)
                is_distance = model.sensor_intprm[sensor, 0] == 1  # `data="dist"`
                if not (is_on_site and is_distance):
                    yield "rangefinders other than the distance from a site", description
                for geom_type in sorted(set(model.geom_type) - set(SUPPORTED_GEOM_TYPES)):
                    type_name = get_geom_type_name(geom_type)
                    yield f"rangefinders in a model with {type_name} geoms", description
            case _SENSOR.mjSENS_CAMPROJECTION if (
                model.cam_projection[reference_id] != int(mujoco.mjtProjection.mjPROJ_PERSPECTIVE)
                or model.cam_distortion[reference_id].any()
                or model.cam_sensorsize[reference_id].any()
            ):
                yield "camprojection with a projection, distortion or sensorsize", description


def _check_geom_pair(model: mujoco.MjModel, geom1: int, geom2: int) -> Iterator[_Finding]:
    ids, collider = [geom1, geom2], get_collider(model, geom1, geom2)
    contacts = f"{'-'.join(map(get_geom_type_name, model.geom_type[ids]))} contacts"
    ccd_flags = int(_DISABLE.mjDSBL_NATIVECCD) | int(_DISABLE.mjDSBL_MULTICCD)
    if not collider:
        yield contacts, " and ".join(_describe_object(model, "geom", geom) for geom in ids)
    elif collider.uses_ccd and model.opt.disableflags & ccd_flags:
        yield f"{contacts} with nativeccd or multiccd disabled", ""
    for geom in ids:
        for feature, is_used in (
            ("condim 4 or 6", model.geom_condim[geom] > 3),
            ("a contact margin or gap", model.geom_margin[geom] or model.geom_gap[geom]),
            ("geom adhesion", model.geom_adhesion[geom]),
            ("surface velocity", model.geom_surfacevel[geom].any()),
        ):
            if is_used:
                yield feature, _describe_object(model, "geom", geom)
