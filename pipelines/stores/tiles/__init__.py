"""Slides, scenes and other large images as a source of tiles, which are cut as they are needed.

`files` opens each as a `Raster`. `survey` finds once which cells of its `Grid` have content, and
`source` numbers those cells and reads them.
"""
