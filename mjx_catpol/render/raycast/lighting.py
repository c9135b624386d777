"""OpenGL's fixed-function Blinn-Phong lighting, split into MuJoCo's additive passes."""

from collections.abc import Sequence

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Vec3
from mjx_catpol.render.raycast.intersection import SmoothNormal
from mjx_catpol.render.scene.primitives import Light, Material

_GLOBAL_AMBIENT = 0.3  # MuJoCo's ambient intensity in a scene without lights.
# A triangle spans much of a highlight, so the interpolated slope is less than the derivative.
_HIGHLIGHT_SLOPE_SCALE = 0.75


def compute_lighting_passes(
    lights: Sequence[Light], material: Material, point: Vec3, normal: Vec3 | SmoothNormal
) -> list[Vec3]:
    """Evaluates the lighting model without shadows.

    Args:
      lights: The lights, in camera space.
      material: The surface's material.
      point: The surface position, in camera space.
      normal: The unit normal of a flat surface, or the `SmoothNormal` of a solid.

    Returns:
      Unclamped RGB colors: the base pass, with the emission and all lights that cast no shadows,
      then one pass for each light that casts shadows.
    """
    to_eye = -point.normalize()
    global_ambient = 0.0 if lights else _GLOBAL_AMBIENT
    passes = [material.rgb * (material.emission + global_ambient)]
    for light in lights:
        to_light = light.get_direction_from(point)
        halfway, attenuation = (to_light + to_eye).normalize(), _compute_attenuation(light, point)
        if isinstance(normal, Vec3):
            n_dot_l = diffuse = normal.dot(to_light)
            specular = xp.power(normal.dot(halfway), material.shininess)
        else:
            to_light, halfway = map(normal.basis.to_local, (to_light, halfway))
            to_light, halfway, attenuation = xp.apply_fusion_barrier(
                (to_light, halfway, attenuation)
            )
            n_dot_l, diffuse = normal.at_sample.dot(to_light), normal.at_pixel.dot(to_light)
            # A first-order expansion of n_dot_h ** shininess from the sample to the pixel's center.
            n_dot_h = xp.maximum(normal.at_sample.dot(halfway), 1e-6)
            delta = normal.at_pixel.dot(halfway) - n_dot_h
            delta = delta * (_HIGHLIGHT_SLOPE_SCALE * material.shininess)
            specular = xp.power(n_dot_h, material.shininess - 1) * (n_dot_h + delta)
        intensity = xp.where(n_dot_l > 0, xp.narrow_dtype(attenuation), 0.0)
        diffuse, specular = diffuse * intensity, specular * intensity * material.specular
        params = light.params
        channels = zip(material.rgb, params.ambient, params.diffuse, params.specular, strict=True)
        rgb = Vec3(*(c * (a * attenuation + d * diffuse) + s * specular for c, a, d, s in channels))
        if params.shadow_half_width:
            passes.append(rgb)
        else:
            passes[0] += rgb
    return passes


def _compute_attenuation(light: Light, point: Vec3) -> Array:
    """Returns the product of the light's angular falloff and distance attenuation at `point`."""
    params = light.params
    if not params.is_spot:
        return 1.0
    cosine = -light.get_direction_from(point).dot(light.pose.axes.z)
    falloff = xp.where(cosine >= params.cos_cutoff, xp.power(cosine, params.exponent), 0.0)
    constant, linear, quadratic = params.attenuation
    if not (linear or quadratic):
        return falloff * (1 / constant)
    distance = (light.pose.origin - point).norm()
    return falloff / (constant + (linear + quadratic * distance) * distance)
