"""The process and the operating system: raw memory, /proc, ELF, OpenMP, frames and the collector. It needs no torch."""
