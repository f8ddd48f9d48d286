"""From what a request gives as an image to its pixels. Pillow is imported only when there is one."""
