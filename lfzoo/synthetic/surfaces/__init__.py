"""Scenes of textured, curved and glossy surfaces with exact disparity, rendered in batches.

`layouts` samples the scenes, `renderer` casts rays through them, and `camera` degrades the views.
All of it is plain torch, fast enough on a GPU to feed a training loop.
"""
