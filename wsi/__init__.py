"""Open whole-slide images, read pixels at a physical scale, and load annotations."""
