"""Measures one case in this process: its time, its trace, its memory and its accuracy."""
