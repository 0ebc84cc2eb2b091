"""Values and shapes that change behind autograd's back."""
