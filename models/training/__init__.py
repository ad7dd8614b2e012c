"""Train networks and linear probes: sampling, augmentation and calibration."""
