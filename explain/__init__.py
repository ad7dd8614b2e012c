"""Run models with Grad-CAM or Attention Rollout, and evaluate their heatmaps."""
