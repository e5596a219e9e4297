"""Array conventions, the formula compiler, the engines and the primitives. No box math.

Dependencies point one way: `frameworks`, `arrays`, `compiler`, `engines`, `dispatch`, `primitives`.
"""
