"""`view`: a Deep Zoom viewer for results, in the browser."""
