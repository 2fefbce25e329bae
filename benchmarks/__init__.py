"""Timings and long calibration runs. `make bench` and `make calibrate` write them into docs/."""
