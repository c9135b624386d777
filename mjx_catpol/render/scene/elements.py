"""Lists the elements that MuJoCo displays by default, and rejects unsupported features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import mujoco
import numpy as np

from mjx_catpol.errors import UserError
from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.vectors import Vec3
from mjx_catpol.render.scene.primitives import LightParams, Material, ShapeType

GeomType = mujoco.mjtGeom
Edit = tuple[str, int]  # The name of an `MjModel` field, and a row of it.
ElementType = Literal["geom", "site", "tendon"]

DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
MIN_OPAQUE_ALPHA = 0.995  # MuJoCo blends elements with a lower alpha.
HEADLIGHT_ID = -1
# The supported geom types, other than planes.
SHAPE_TYPES = {
    GeomType.mjGEOM_SPHERE: ShapeType.CAPSULE,
    GeomType.mjGEOM_CAPSULE: ShapeType.CAPSULE,
    GeomType.mjGEOM_ELLIPSOID: ShapeType.CAPSULE,
    GeomType.mjGEOM_CYLINDER: ShapeType.CYLINDER,
    GeomType.mjGEOM_BOX: ShapeType.BOX,
}

_MAX_LIGHT_COUNT = 8  # OpenGL's limit.
_EDITABLE_FIELDS = (
    "geom_pos",
    "geom_size",
    "site_pos",
    "site_size",
    "light_pos",
    "body_pos",
    "body_quat",
)
_VISUAL_PREFIXES = ("cam_", "light_", "mat_", "tex_", "mesh_", "hfield_", "skin_")
_VISUAL_FIELDS = {
    *(f"{prefix}_{name}" for prefix in ("geom", "site") for name in ("quat", "type")),
    *(
        f"{prefix}_{name}"
        for prefix in ("geom", "site", "tendon")
        for name in ("rgba", "matid", "group")
    ),
    "tendon_width",
    "tendon_range",
    "tendon_lengthspring",
}


@dataclass(frozen=True)
class Element:
    """A visible geom, site or tendon. The defaults are MuJoCo's for an element without a material.

    Attributes:
      element_type: The prefix of the element's `MjModel` fields.
      index: The element's row in those fields.
      material_id: The material, or -1 for none.
      texture_id: The material's RGB texture, or -1 for none.
      shininess: The specular exponent, in [0, 128].
    """

    element_type: ElementType
    index: int
    rgba: tuple[float, ...]
    material_id: int = -1
    texture_id: int = -1
    specular: float = 0.5
    shininess: float = 64.0
    emission: float = 0.0
    reflectance: float = 0.0

    @property
    def is_opaque(self) -> bool:
        """Whether the element is rendered without blending."""
        return self.rgba[3] >= MIN_OPAQUE_ALPHA

    @property
    def is_reflective(self) -> bool:
        """Whether the element's material can act as a mirror."""
        return self.reflectance > 0 and self.is_opaque

    def get_field_key(self, name: str) -> Edit:
        """Returns the element's (field, row) pair for `name`, such as ("geom_pos", 3) for "pos"."""
        return f"{self.element_type}_{name}", self.index

    def read_field(self, model: mujoco.MjModel, name: str) -> Any:
        """Returns the element's row of the field `<element_type>_<name>` of `model`."""
        field_name, row = self.get_field_key(name)
        return getattr(model, field_name)[row]

    def raise_unsupported(self, model: mujoco.MjModel, feature: str) -> NoReturn:
        """Raises a `UserError` that names `feature` and this element."""
        name = getattr(model, self.element_type)(self.index).name or self.index
        raise_unsupported(f"{feature} ({self.element_type} {name!r})")


def raise_unsupported(feature: str) -> NoReturn:
    """Raises a `UserError` that names the unsupported `feature`."""
    raise UserError(f"The renderer does not support {feature}.")


def find_visible_elements(model: mujoco.MjModel, element_type: ElementType) -> list[Element]:
    """Returns the elements that have a nonzero alpha and a group that is enabled by default."""
    is_group_enabled = getattr(mujoco.MjvOption(), f"{element_type}group")
    elements = []
    for index, group in enumerate(getattr(model, f"{element_type}_group")):
        rgba = tuple(getattr(model, f"{element_type}_rgba")[index].tolist())
        element = Element(element_type, index, rgba)
        if (material_id := int(element.read_field(model, "matid"))) >= 0:
            material = model.mat(material_id)
            element = replace(
                element,
                rgba=tuple(material.rgba.tolist()) if rgba == DEFAULT_RGBA else rgba,
                material_id=material_id,
                texture_id=int(model.mat_texid[material_id, mujoco.mjtTextureRole.mjTEXROLE_RGB]),
                specular=material.specular.item(),
                shininess=128 * material.shininess.item(),
                emission=material.emission.item(),
                reflectance=material.reflectance.item(),
            )
        if is_group_enabled[np.clip(group, 0, len(is_group_enabled) - 1)] and element.rgba[3] > 0:
            elements.append(element)
    return elements


def find_planes_and_solids(model: mujoco.MjModel) -> tuple[list[Element], list[Element]]:
    """Returns the visible planes, and the other visible geoms and sites.

    Raises:
      UserError: If a visible element has an unsupported shape, texture or reflection.
    """
    if model.nskin or model.nflex:
        raise_unsupported("skins" if model.nskin else "flexes")
    if np.any(model.actuator_trntype == mujoco.mjtTrn.mjTRN_SLIDERCRANK):
        raise_unsupported("slider-crank actuators")
    planes: list[Element] = []
    solids: list[Element] = []
    for element in find_visible_elements(model, "geom") + find_visible_elements(model, "site"):
        geom_type = GeomType(element.read_field(model, "type"))
        is_textured = element.texture_id >= 0
        if geom_type == GeomType.mjGEOM_PLANE:
            if min(element.read_field(model, "size")[:2]) <= 0:
                element.raise_unsupported(model, "an infinite plane; set a positive size")
            if is_textured and not _is_2d_texture(model, element.texture_id):
                element.raise_unsupported(model, "a cube texture on a plane")
            planes.append(element)
            continue
        type_name = geom_type.name.removeprefix("mjGEOM_").lower()
        if geom_type not in SHAPE_TYPES:
            element.raise_unsupported(model, f"the geom type {type_name}")
        if is_textured:
            element.raise_unsupported(model, f"a texture on a {type_name}")
        # In MuJoCo, only the first reflective plane or box is a mirror.
        is_first_mirror = element.is_reflective and not any(p.is_reflective for p in planes)
        if geom_type == GeomType.mjGEOM_BOX and is_first_mirror:
            element.raise_unsupported(model, "reflections in a box")
        solids.append(element)
    return planes, solids


def stack_materials(elements: Sequence[Element]) -> Material:
    """Returns the materials of `elements`. Leaves are [G, 1], or scalars where all are equal."""
    columns = xp.narrow_dtype([(*e.rgba, e.specular, e.shininess, e.emission) for e in elements]).T
    *rgb, alpha, specular, shininess, emission = (
        column[0] if np.all(column == column[0]) else column[:, None] for column in columns
    )
    return Material(Vec3(*rgb), alpha, specular, shininess, emission)


def _is_2d_texture(model: mujoco.MjModel, texture_id: int) -> bool:
    return model.tex_type[texture_id] == mujoco.mjtTexture.mjTEXTURE_2D


def read_texture(model: mujoco.MjModel, texture_id: int) -> np.ndarray:
    """Returns a texture as uint8 [height, width, 3], with 2D sRGB textures decoded to linear.

    Raises:
      UserError: If the texture does not have three channels.
    """
    if model.tex_nchannel[texture_id] != 3:
        name = model.texture(texture_id).name or int(texture_id)
        raise_unsupported(f"a texture that is not RGB (texture {name!r})")
    height, width = model.tex_height[texture_id], model.tex_width[texture_id]
    start = model.tex_adr[texture_id]
    image = model.tex_data[start : start + height * width * 3].reshape(height, width, 3)
    is_srgb = model.tex_colorspace[texture_id] == mujoco.mjtColorSpace.mjCOLORSPACE_SRGB
    if is_srgb and _is_2d_texture(model, texture_id):
        srgb = np.arange(256) / 255
        linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
        return np.rint(linear * 255).astype(np.uint8)[image]
    return image


def resolve_camera_id(model: mujoco.MjModel, camera: int | str) -> int:
    """Returns the index of the camera with the given index or name.

    Raises:
      UserError: If the camera does not exist, is orthographic or has a `sensorsize`.
    """
    names = [model.camera(i).name for i in range(model.ncam)]
    if isinstance(camera, str) and camera and camera in names:
        camera_id = names.index(camera)
    elif isinstance(camera, int | np.integer) and 0 <= camera < model.ncam:
        camera_id = int(camera)
    else:
        choices = ", ".join(f"{i} ({name})" if name else str(i) for i, name in enumerate(names))
        raise UserError(f"Unknown camera {camera!r}. The model has: {choices or 'none'}.")
    if model.cam_projection[camera_id] != mujoco.mjtProjection.mjPROJ_PERSPECTIVE:
        raise_unsupported(f"an orthographic camera (camera {camera!r})")
    if model.cam_sensorsize[camera_id, 1]:
        raise_unsupported(f"a camera with a sensorsize; set fovy instead (camera {camera!r})")
    return camera_id


def read_light_params(model: mujoco.MjModel) -> dict[int, LightParams]:
    """Returns the active lights by index. Like MuJoCo, it ignores point and image lights."""
    visual, params = model.vis, {}
    if visual.headlight.active:
        params[HEADLIGHT_ID] = LightParams(
            ambient=tuple(visual.headlight.ambient.tolist()),
            diffuse=tuple(visual.headlight.diffuse.tolist()),
            specular=tuple(visual.headlight.specular.tolist()),
        )
    for light_id in np.flatnonzero(model.light_active)[: _MAX_LIGHT_COUNT - len(params)]:
        light, light_type = model.light(light_id), model.light_type[light_id]
        is_spot = light_type == mujoco.mjtLightType.mjLIGHT_SPOT
        if not is_spot and light_type != mujoco.mjtLightType.mjLIGHT_DIRECTIONAL:
            continue
        cutoff = np.radians(light.cutoff.item())
        if is_spot:
            half_width = np.tan(min(cutoff * visual.map.shadowscale, np.radians(80)))
        else:
            half_width = model.stat.extent * visual.map.shadowclip
        casts_shadow = light.castshadow.item() and visual.quality.shadowsize > 0
        params[int(light_id)] = LightParams(
            ambient=tuple(light.ambient.tolist()),
            diffuse=tuple(light.diffuse.tolist()),
            specular=tuple(light.specular.tolist()),
            is_spot=bool(is_spot),
            cos_cutoff=float(np.cos(cutoff)),
            exponent=light.exponent.item(),
            attenuation=tuple(light.attenuation.tolist()),
            shadow_half_width=float(half_width) if casts_shadow else 0.0,
            shadow_map_size=visual.quality.shadowsize,
        )
    return params


def filter_visual_edits(
    model: mujoco.MjModel, camera_id: int, edited: Sequence[Edit]
) -> tuple[Edit, ...]:
    """Returns the entries of `edited` that affect the image.

    Raises:
      UserError: If an entry affects the image but is unsupported, or its row is out of range.
    """
    modes = [mujoco.mjtCamLight(m).name for m in (model.cam_mode[camera_id], *model.light_mode)]
    tracks_com = any(mode.endswith("COM") for mode in modes)
    for name, row in edited:
        if name in _EDITABLE_FIELDS:
            if not 0 <= row < len(getattr(model, name)):
                raise UserError(f"The model's {name} has no row {row}.")
            if name == "geom_size" and model.geom_type[row] == GeomType.mjGEOM_PLANE:
                raise_unsupported(f"per-episode edits of a plane's geom_size (row {row})")
        elif name in _VISUAL_FIELDS or name.startswith(_VISUAL_PREFIXES):
            raise_unsupported(
                f"per-episode edits of {name}; editable fields are {', '.join(_EDITABLE_FIELDS)}"
            )
        elif name in ("body_mass", "body_ipos") and tracks_com:
            raise_unsupported(
                f"per-episode edits of {name} while a camera or light tracks a center of mass"
            )
    return tuple((name, int(row)) for name, row in edited if name in _EDITABLE_FIELDS)
