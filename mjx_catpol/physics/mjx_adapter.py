"""Every access to `mjx.Data._impl`, which is private and changes between MJX releases."""

import jax
import numpy as np

from mjx_catpol.backend.libraries import mjx
from mjx_catpol.physics.state import ContactForces


def get_mass_matrix(data: mjx.Data) -> jax.Array:
    """Returns the dense mass matrix [V, V]."""
    return data._impl.M


def get_tendon_jacobian(data: mjx.Data) -> jax.Array:
    """Returns the dense `ten_J` [ntendon, V]."""
    return data._impl.ten_J


def set_contact_forces(
    model: mjx.Model, data: mjx.Data, contacts: ContactForces
) -> tuple[mjx.Model, mjx.Data]:
    """Returns `model` and `data` with `contacts` as elliptic ones, for `mjx.sensor_acc`."""
    slot_count, contact = len(contacts.force), data._impl.contact
    if slot_count:
        contact = contact.replace(
            pos=contacts.pos,
            frame=contacts.frame,
            geom=contacts.geoms,
            dim=np.full(slot_count, 3),
            efc_address=3 * np.arange(slot_count),
        )
    impl = data._impl.replace(contact=contact, ncon=slot_count, efc_force=contacts.force.ravel())
    return model.tree_replace({"opt.cone": mjx.ConeType.ELLIPTIC}), data.replace(_impl=impl)
