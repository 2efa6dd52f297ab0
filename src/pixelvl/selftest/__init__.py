"""`pixelvl selftest`: compares each code path on this device with float32 on the CPU."""
