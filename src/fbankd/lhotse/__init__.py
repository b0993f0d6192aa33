"""fbankd for lhotse: extractors for dataloaders, and the corpus job for a `CutSet`."""

from fbankd.lhotse.corpus import extract_cuts
from fbankd.lhotse.extractors import LocalFbank, ServiceFbank

__all__ = ["LocalFbank", "ServiceFbank", "extract_cuts"]
