"""The recipe of the `.street2` weights: 3D streets for geometry, photos for looks."""
