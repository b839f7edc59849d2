"""Speed, measured as ratios side by side on a scratch stack."""
