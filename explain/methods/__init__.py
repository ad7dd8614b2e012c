"""Attribution, Grad-CAM and Attention Rollout, from the same forward pass as the logits."""
