"""A reference deployment, to copy: an app, its tasks and policies, and a stand-in for the vendor."""
