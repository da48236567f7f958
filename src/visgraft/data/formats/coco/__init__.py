"""COCO JSON, and its forms in LVIS, MDETR and labelling tools."""
