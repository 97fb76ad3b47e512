"""What turns a plain file into a model with nothing set: tables, masks, text and pretrained backbones.

The engine never imports this package. It finds these parts by their names in `swag_dist/plugins.py`.
"""
