"""The published weights of LF-Prism."""

from lfzoo.core.registry import register_tag
from lfzoo.weights.bundled import create_bundled_tag

register_tag(create_bundled_tag("lf_prism_vits.street2", options={"full_size": True}))
register_tag(
    create_bundled_tag("lf_prism_vitb.street2", options={"full_size": True, "patches": 2400})
)
register_tag(
    create_bundled_tag("lf_prism_vitl.street2", options={"full_size": True, "patches": 2400})
)
register_tag(create_bundled_tag("lf_prism_vits.street", options={"full_size": False}, variant=True))
register_tag(
    create_bundled_tag(
        "lf_prism_vitb.street", options={"full_size": False, "patches": 2400}, variant=True
    )
)
