"""A model with unsupported features is refused, by one error that names all of them."""

import pytest

from mjx_catpol.errors import UserError
from mjx_catpol.physics import support
from mjx_catpol.physics.engine import Physics
from tests.helpers.physics import make_free_bodies, make_model

BOX = 'type="box" size=".1 .1 .1"'
SITES = """<site name="a" pos="0 0 1"/><site name="inside" pos="1 0 1.01"/>
    <geom name="drum" type="cylinder" size=".1 .1" pos="1 0 1"/>
    <body pos="2 0 1"><joint type="slide"/><geom name="ball" size=".1"/><site name="b"/></body>"""
MESH = '<asset><mesh name="mesh" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>'


def make_tendon(attributes="", wrap=""):
    path = f'<site site="a"/>{wrap}<site site="b"/>'
    return f'<tendon><spatial name="rope" {attributes}>{path}</spatial></tendon>'


def make_motor(attributes):
    return f'<actuator><motor joint="actuated" ctrlrange="-1 1" {attributes}/></actuator>'


@pytest.mark.parametrize(
    ("bodies", "expected_message"),
    [
        (make_free_bodies(BOX, BOX + ' name="crate"'), "box-box contacts.*crate"),
        (make_free_bodies('size=".1" condim="6"'), "condim 4 or 6"),
        (make_free_bodies('size=".1" margin=".1"'), "margin"),
        (make_free_bodies('size=".1" adhesion="1"'), "adhesion"),
        (make_free_bodies('size=".1" fluidshape="ellipsoid"'), "ellipsoid fluid"),
        (make_free_bodies('size=".1" solref=".02 -1"'), "solref"),
        ('<body mocap="true"/>', "mocap"),
        ('<body><joint stiffness="1" springyield="1"/><geom size=".1"/></body>', "springyield"),
    ],
)
def test_physics_rejects_unsupported_body_by_name(bodies, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Physics(make_model(bodies))


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ('integrator="RK4"', "RK4 with free joints"),
        ('integrator="implicit"', "implicit integrator"),
        ('noslip_iterations="3"', "noslip"),
        ('solver="PGS"', "pgs solver"),
        ('iterations="1"', "iterations=1, which must be at least 50"),
        ('tolerance="0.1"', "tolerance=0.1, which must be at most"),
        ('solmix="series"', "solmix"),
        ('actuatorgroupdisable="0"', "disableactuator"),
    ],
)
def test_physics_rejects_unsupported_option_by_name(option, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Physics(make_model(make_free_bodies('size=".1"'), option))


@pytest.mark.parametrize(
    ("sections", "expected_message"),
    [
        ('<equality><weld body1="actuated"/></equality>', "weld equality"),
        ('<actuator><motor joint="actuated"/></actuator>', r"ctrlrange \(actuator 1\)"),
        (make_motor('damping="1"'), "actuator damping"),
        (make_motor('delay=".01" nsample="2"'), "actuator_delay"),
        ('<contact><pair geom1="drum" geom2="ball"/></contact>', "explicit contact pairs"),
        ('<option><flag override="enable"/></option>', 'override="enable"'),
        ('<option><flag sensor="disable"/></option>', 'sensor="disable"'),
        ("<sensor><e_kinetic/></sensor>", "e_kinetic sensor"),
        ('<sensor><rangefinder site="a" data="normal"/></sensor>', "rangefinders other than"),
        (
            f'{MESH}<worldbody><geom type="mesh" mesh="mesh" contype="0" conaffinity="0"/>'
            '</worldbody><sensor><rangefinder site="a"/></sensor>',
            "rangefinders in a model with mesh geoms",
        ),
        (make_tendon() + '<sensor><force site="b"/></sensor>', "force and torque sensors"),
        (make_tendon('springlength="0 1" stiffness="1 1"'), "cables with polynomial.*rope"),
        (make_tendon(wrap='<geom geom="drum" sidesite="inside"/>'), "sidesite"),
    ],
)
def test_physics_rejects_unsupported_section_by_name(sections, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Physics(make_model(SITES, sections=sections))


def test_physics_names_all_unsupported_features_in_one_error():
    bodies = make_free_bodies(BOX, BOX + ' condim="4"') + '<body name="hand" mocap="true"/>'
    with pytest.raises(UserError) as error:
        Physics(make_model(bodies, 'integrator="implicit"'))
    assert str(error.value) == (
        "the physics does not support mocap bodies (body 'hand'); the implicit integrator;"
        " condim 4 or 6 (geom 3); box-box contacts (geom 2 and geom 3)"
    )


def test_physics_rejects_a_field_and_an_option_that_are_not_listed(monkeypatch):
    """This is how the attributes of a later MuJoCo release appear."""
    monkeypatch.setattr(support, "_SUPPORTED_FIELDS", support._SUPPORTED_FIELDS - {"dof_damping"})
    options = support._SUPPORTED_OPTIONS.replace("viscosity", "")
    monkeypatch.setattr(support, "_SUPPORTED_OPTIONS", options)
    with pytest.raises(UserError, match=r"dof_damping \(joint 'actuated'\); option viscosity=2"):
        Physics(make_model(option='viscosity="2"'))
