"""Spatial tendons as chains of capsules. A slack tendon follows a catenary."""

from dataclasses import dataclass

import jax
import mujoco
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Vec3, make_vec3
from mjx_catpol.render.scene.elements import DEFAULT_RGBA, Element, find_visible_elements
from mjx_catpol.render.scene.world import World

_WrapType = mujoco.mjtWrap
_MAX_CATENARY_SEGMENT_COUNT = 99  # MuJoCo's limit.
_NEWTON_ITERATION_COUNT = 3


@dataclass(frozen=True)
class Tendon:
    """A visible spatial tendon.

    Attributes:
      element: The tendon's index and material.
      site_pairs: The site indices at the ends of each span.
      catenary_length: The length below which the tendon is slack; 0 if it is always straight.
      segment_count: The number of capsules.
    """

    element: Element
    site_pairs: tuple[tuple[int, int], ...]
    catenary_length: float
    segment_count: int

    def compute_segments(self, world: World) -> tuple[Vec3, Vec3, Vec3]:
        """Returns the start and end points [segment_count, B] in world space, and the RGB color."""
        batch_shape = world.xpos.shape[-1:]
        site_xpos = {
            site_id: world.compute_attached_pose("site", site_id).origin
            for pair in self.site_pairs
            for site_id in pair
        }
        site_xpos = xp.apply_fusion_barrier(
            jax.tree.map(lambda x: xp.broadcast_to(x, batch_shape), site_xpos)
        )
        starts = [site_xpos[site_id] for site_id, _ in self.site_pairs]
        ends = [site_xpos[site_id] for _, site_id in self.site_pairs]
        length = sum((end - start).norm() for start, end in zip(starts, ends, strict=True))
        rgb = self._compute_color(world.model, length)
        if not self.catenary_length:
            return _stack_points(starts), _stack_points(ends), rgb
        up = -make_vec3(world.model.opt.gravity).normalize()
        points = xp.apply_fusion_barrier(
            _compute_catenary(starts[0], ends[0], up, self.catenary_length, self.segment_count)
        )
        return Vec3(*(c[:-1] for c in points)), Vec3(*(c[1:] for c in points)), rgb

    def _compute_color(self, model: mujoco.MjModel, length: Array) -> Vec3:
        """Interpolates toward the constraint color by the impedance of the tendon's limit."""
        element = self.element
        rgb = make_vec3(element.rgba[:3])
        if not _has_limit_color(model, element):
            return rgb
        lower, upper = element.read_field(model, "range").tolist()
        dmin, dmax, width, midpoint, power = element.read_field(model, "solimp_lim").tolist()
        margin = float(element.read_field(model, "margin"))
        violation = margin - xp.minimum(length - lower, upper - length)
        x = xp.clip(violation / max(width, 1e-15), 0.0, 1.0)
        lower_branch = midpoint * xp.power(x / midpoint, power)
        upper_branch = 1 - (1 - midpoint) * xp.power((1 - x) / (1 - midpoint), power)
        impedance = dmin + (dmax - dmin) * xp.where(x <= midpoint, lower_branch, upper_branch)
        is_active = (violation > 0) & (length >= self.catenary_length)
        constraint_rgb = make_vec3(model.vis.rgba.constraint[:3])
        return rgb + (constraint_rgb - rgb) * xp.where(is_active, impedance, 0.0)


def find_tendons(model: mujoco.MjModel) -> list[Tendon]:
    """Returns the visible spatial tendons.

    Raises:
      UserError: If one wraps a geom, is textured or transparent, or has both pulleys and a color
        that depends on its limit.
    """
    tendons = []
    for element in find_visible_elements(model, "tendon"):
        address = element.read_field(model, "adr")
        path = slice(address, address + element.read_field(model, "num"))
        wrap_types, object_ids = model.wrap_type[path], model.wrap_objid[path].tolist()
        geom_wrap_types = (int(_WrapType.mjWRAP_SPHERE), int(_WrapType.mjWRAP_CYLINDER))
        if np.isin(wrap_types, geom_wrap_types).any():
            element.raise_unsupported(model, "tendon wrapping")
        is_site = wrap_types == _WrapType.mjWRAP_SITE
        site_pairs = tuple(
            (object_ids[i], object_ids[i + 1]) for i in np.flatnonzero(is_site[:-1] & is_site[1:])
        )
        if not site_pairs:
            continue
        if element.texture_id >= 0 or not element.is_opaque:
            element.raise_unsupported(model, "a textured or transparent tendon")
        if _has_limit_color(model, element) and not is_site.all():
            element.raise_unsupported(model, "the limit color of a tendon with pulleys; set rgba")
        segment_count = len(site_pairs)
        if catenary_length := _get_catenary_length(model, element):
            segment_count = min(model.vis.quality.numslices, _MAX_CATENARY_SEGMENT_COUNT)
        tendons.append(Tendon(element, site_pairs, catenary_length, segment_count))
    return tendons


def _stack_points(points: list[Vec3]) -> Vec3:
    return jax.tree.map(lambda *coordinates: xp.stack(coordinates), *points)


def _has_limit_color(model: mujoco.MjModel, element: Element) -> bool:
    """Returns whether MuJoCo recolors the tendon at its limit, which requires the default color."""
    bits = mujoco.mjtDisableBit
    is_disabled = model.opt.disableflags & (int(bits.mjDSBL_LIMIT) | int(bits.mjDSBL_CONSTRAINT))
    has_default_color = element.material_id < 0 and element.rgba == DEFAULT_RGBA
    return bool(has_default_color and element.read_field(model, "limited") and not is_disabled)


def _get_catenary_length(model: mujoco.MjModel, element: Element) -> float:
    """Returns the slack length of a two-site tendon with only a limit or a spring, else 0."""

    def has_nonzero(*names: str) -> bool:
        return any(np.any(element.read_field(model, name)) for name in names)

    actuated_ids = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON, 0]
    is_gravity_disabled = model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_GRAVITY)
    if is_gravity_disabled or not model.opt.gravity.any() or element.index in actuated_ids:
        return 0.0
    has_dissipation = has_nonzero("damping", "dampingpoly", "frictionloss")
    if element.read_field(model, "num") != 2 or has_dissipation:
        return 0.0
    has_spring = has_nonzero("stiffness", "stiffnesspoly")
    lower, upper = element.read_field(model, "lengthspring" if has_spring else "range")
    return float(upper) if lower == 0 and (has_spring or has_nonzero("limited")) else 0.0


def _compute_catenary(start: Vec3, end: Vec3, up: Vec3, length: float, segment_count: int) -> Vec3:
    """Returns points [segment_count + 1, B] on the curve of arc length `length` between ends."""
    chord = end - start
    rise = chord.dot(up)
    horizontal = chord - up * rise
    span = xp.maximum(horizontal.norm(), 1e-9)
    index = np.arange(segment_count + 1, dtype=np.float32)[:, None]
    # MuJoCo's spacing, in which the last segment is twice as long as the others.
    t = xp.where(index == segment_count, 1.0, index / (segment_count + 1))

    # The curve is c cosh((x - x0) / c), where a = span / 2c solves sinh(a) / a = ratio.
    ratio = xp.clip(xp.sqrt(xp.maximum(length**2 - rise**2, 0.0)) / span, 1 + 1e-6, 1e3)
    a = initial_guess = xp.sqrt(6 * xp.log(ratio))
    for _ in range(_NEWTON_ITERATION_COUNT):  # On the equation's logarithm, which is nearly linear.
        sinh = xp.sinh(a)
        a = xp.apply_fusion_barrier(
            a - xp.log(sinh / (a * ratio)) / (xp.sqrt(1 + sinh**2) / sinh - 1 / a)
        )
    a = xp.where(ratio < 1.01, initial_guess, a)  # Near 1, float32 rounding dominates the updates.
    shift = 0.5 * xp.log(xp.maximum(length + rise, 1e-9) / xp.maximum(length - rise, 1e-9))
    a, shift = xp.apply_fusion_barrier((a, shift))
    catenary_height = span / a * xp.sinh(a * t) * xp.sinh(a * (t - 1) + shift)

    # If the chord is nearly vertical, the curve degenerates to two lines that meet at a vertex.
    vertex_height = 0.5 * (rise - xp.sqrt(xp.maximum(length**2 - span**2, 0.0)))
    descent, ascent = xp.minimum(2 * t, 1.0), xp.maximum(2 * t - 1, 0.0)
    is_vertex = index == segment_count // 2
    descent, ascent = xp.where(is_vertex, 1.0, descent), xp.where(is_vertex, 0.0, ascent)
    vertex_fraction = vertex_height / (2 * vertex_height - rise)
    polyline = (
        vertex_fraction * descent + (1 - vertex_fraction) * ascent,
        vertex_height * descent + (rise - vertex_height) * ascent,
    )

    fraction, height = xp.select_tree(length > 100 * span, polyline, (t, catenary_height))
    is_taut = chord.norm() >= length
    fraction, height = xp.select_tree(is_taut, (t, t * rise), (fraction, height))
    return start + horizontal * fraction + up * xp.apply_fusion_barrier(height)
