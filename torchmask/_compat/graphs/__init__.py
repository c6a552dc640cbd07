"""AOT autograd, inductor and symbolic shapes."""
