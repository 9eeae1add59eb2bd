from .architecture import Architecture as Architecture
