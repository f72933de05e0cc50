"""The passes over molecules, compiled for the CPU and the GPU from one source."""
