"""Where a trace's memory goes: what each allocation is, the peak, and growth."""
