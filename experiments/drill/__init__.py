"""The fault drill: break a scratch stack in mid-batch, and audit what comes out."""
