"""The built-in rewrite rules, one in each file. `streamline` applies them.

To add one, write a `RewriteRule` in a new file, and give it a row in `streamline._RULES`.
"""
