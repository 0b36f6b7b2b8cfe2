//! Pins a part of the format. Whoever has to change a value here must raise the version with it.

use super::*;
use crate::backend::shared_sizes;
use crate::bootstrap::roster::Card;
use crate::bootstrap::{decode, encode};

const VERSION: u8 = 9;
const REMEDY: &str = "raise FORMAT_VERSION, and then pin the new format here";

#[test]
fn shared_memory_has_the_sizes_of_its_version() {
    let pinned = [
        ("host control", 16),
        ("host header", 32),
        ("host addresses", 16),
        ("host terms", 40),
        ("host control page", 4096),
        ("host stage offset", 10_368),
        ("host slot", 141_440),
        ("ring control", 256),
        ("ring header", 32),
        ("ring control page", 4096),
        ("ring", 256 << 10),
        ("pad prefix", 256),
        ("GPU flags offset", 128),
        ("GPU packets", 4608 << 10),
        ("GPU stage offset", 10 << 20),
        ("GPU stage", 16 << 20),
        ("GPU link", 4 << 20),
        ("GPU link slots offset", 528 << 10),
    ];
    assert_eq!((FORMAT_VERSION, shared_sizes()), (VERSION.into(), pinned.into()), "{REMEDY}");
}

#[test]
fn a_card_has_the_encoding_of_its_version() {
    let (stamp, world_size, name) = ([VERSION, 7, 1, 8], [2], [9]);
    let (network, host_label) = ([1, b'b', 10], [0xab; 16]);
    let (endpoint, has_directory, process) = ([0, 0, 127, 0, 0, 1, 80], [1], [11]);
    let parts: [&[u8]; _] =
        [&stamp, &world_size, &name, &network, &host_label, &endpoint, &has_directory, &process];
    let card: Card = decode(&parts.concat()).expect(REMEDY);
    assert_eq!(encode(&card), parts.concat(), "{REMEDY}");
    assert!(card.stamp == Stamp { leader_id: Some(8), ..Stamp::new(7) }, "{REMEDY}");
    assert_eq!(card.address.process, 11, "{REMEDY}");
}
