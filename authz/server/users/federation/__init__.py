"""Login through external identity providers, and periodic revalidation of their users."""
