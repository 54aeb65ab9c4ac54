"""The built-in rewrite rules, one in each file. Most are applied by `streamline`.

`precompute` and `conv_as_matmul` apply those that must run before the weights are rescaled.

To add one, write a `RewriteRule` in a new file, and give it a row in `streamline._RULES`.
"""
