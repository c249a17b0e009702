"""Trees on an NVIDIA GPU, with the CPU's bits. Only a job that asks for one imports this."""
