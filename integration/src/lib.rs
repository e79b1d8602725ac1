//! Throwaway hosts for testing Holdfast with real packets.
