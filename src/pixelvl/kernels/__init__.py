"""Operators that replace those of torch on specific hardware."""
