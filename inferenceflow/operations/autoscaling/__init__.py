"""`inferenceflow autoscale`: starts workers as late as the deadlines allow, and stops them."""
