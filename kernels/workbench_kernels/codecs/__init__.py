"""Element and scale arithmetic, shared by both back ends and generic over the lane count."""
