"""`python -m nearkin.gallery.warmup`: compile all kernels ahead of time. Nothing imports this module."""

import runpy

if __name__ == "__main__":
    runpy.run_module("nearkin.warmup", run_name="__main__")
