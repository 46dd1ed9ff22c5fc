"""Reports which ops were fused, and why the others were not."""
