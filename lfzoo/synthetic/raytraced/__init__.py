"""Ray-cast 3D streets with exact labels and disparity for every view.

`street.Street` renders clean views, `degrade.Degradation` adds camera artefacts, and
`dataset_writer.write_streets` writes a dataset. Only `tracer` imports Mitsuba.
"""
