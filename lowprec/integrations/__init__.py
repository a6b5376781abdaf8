"""Every private name of another library that lowprec uses, and every hook or wrapper that it installs.

Importing these modules changes nothing in torch. docs/hooks.md gives the reason for each hook.
"""
