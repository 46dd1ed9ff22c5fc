"""Measures the steps of a user's own loop: in a script, in a `record` block, or in a function.

Inside the loop's process, a recorder leaves a `RawRecording` and traces in a scratch folder.
`assembling` turns those into a run. It needs no torch, so for a script it runs in the parent.
"""
