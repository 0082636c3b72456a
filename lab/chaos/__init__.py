"""`make chaos`: real processes under seeded faults, judged by a checker that imports nothing of the product.

A seed fixes the faults and the choices of the load. It cannot fix how real processes interleave.
"""
