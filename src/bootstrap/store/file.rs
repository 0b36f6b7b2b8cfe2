//! A store in one file: a signature, then all entries, rewritten under a lock at each change.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Provision, Store};
use crate::bootstrap::{decode, encode};
use crate::deadline::Deadline;
use crate::error::{OsContext, Result};
use crate::process::{self, PerProcess};

const SIGNATURE: &[u8] = b"symm_mem store\n";
const MAX_FILE_BYTES: u64 = 4 << 20;
/// Many polling ranks leave the lock free only in gaps, which a writer that slept would miss.
const RETRY_AT_ONCE_FOR: Duration = Duration::from_millis(1);

type Entries = BTreeMap<String, Vec<u8>>;

pub struct FileStore {
    path: PathBuf,
    owner: bool,
    removal: OnceCell<Removal>,
    deadline: Deadline,
}

/// Removes a store's file when it is dropped or the process exits, whichever comes first.
struct Removal(Arc<PathBuf>);

static DUE_AT_EXIT: PerProcess<Mutex<Vec<Weak<PathBuf>>>> = PerProcess::new();

impl Removal {
    fn new(path: &Path) -> Self {
        extern "C" fn remove_files() {
            if let Some(paths) = DUE_AT_EXIT.get().try_lock_for(Duration::from_millis(100)) {
                paths.iter().filter_map(Weak::upgrade).for_each(|path| drop(Removal(path)));
            }
        }
        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| process::at_exit(remove_files));
        let (path, mut due) = (Arc::new(path.to_owned()), DUE_AT_EXIT.get().lock());
        due.retain(|path| path.strong_count() > 0);
        due.push(Arc::downgrade(&path));
        Self(path)
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&*self.0);
    }
}

impl FileStore {
    pub fn new(path: &Path, owner: bool, deadline: Deadline) -> Result<Self> {
        // The program may change its directory before the file is removed.
        let path = std::path::absolute(path).or_could_not(format_args!("locate {path:?}"))?;
        Ok(Self { path, owner, removal: OnceCell::new(), deadline })
    }

    /// The file is opened anew each time, since an earlier world's owner may remove it. On NFS,
    /// that makes it stale for the other hosts that have it open.
    fn with_file<T>(&self, action: impl Fn(&File) -> Result<T>) -> Result<T> {
        let path = &self.path;
        loop {
            // The file holds the job's token, so it is private.
            let file = (OpenOptions::new().read(true).write(true).create(true).truncate(false))
                .mode(0o600)
                .open(path)
                .or_could_not(format_args!(
                    "open the store file {path:?} (its directory must exist)"
                ))?;
            let is_stale =
                || file.metadata().is_err_and(|it| it.kind() == ErrorKind::StaleNetworkFileHandle);
            match action(&file) {
                Err(_) if is_stale() && !self.deadline.has_passed() => {}
                outcome => return outcome,
            }
        }
    }

    fn lock_and_read<'a>(
        &self,
        file: &'a File,
        try_lock: fn(&File) -> std::result::Result<(), TryLockError>,
    ) -> Result<(LockedFile<'a>, Entries)> {
        let path = &self.path;
        let metadata = file.metadata().or_could_not(format_args!("examine {path:?}"))?;
        ensure!(
            metadata.is_file() && metadata.uid() == rustix::process::geteuid().as_raw(),
            InvalidArgument,
            "{path:?} is not a plain file of this user; choose another path for the store"
        );
        let started = Instant::now();
        while let Err(refusal) = try_lock(file) {
            if let TryLockError::Error(cause) = refusal {
                return Err(cause).or_could_not(format_args!(
                    "lock {path:?} (its file system must support flock)"
                ));
            }
            // A lock is held for microseconds, so the last poll of a join may overrun a little.
            ensure!(
                !self.deadline.has_passed() || self.overrun() < Duration::from_millis(500),
                Timeout,
                "{path:?} stayed locked for {}; look for a stopped process that holds it",
                self.deadline.timeout
            );
            if started.elapsed() < RETRY_AT_ONCE_FOR {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        let file = LockedFile(file);
        let mut content = Vec::new();
        (file.0.take(MAX_FILE_BYTES).read_to_end(&mut content))
            .or_could_not(format_args!("read {path:?}"))?;
        let entries = match content.strip_prefix(SIGNATURE) {
            // A writer that was killed halfway leaves nothing that a new job needs.
            Some(body) => decode(body).unwrap_or_default(),
            None if content.is_empty() => Entries::new(),
            None => bail!(
                InvalidArgument,
                "{path:?} holds other data and was left alone; choose a new path for the store"
            ),
        };
        Ok((file, entries))
    }

    fn overrun(&self) -> Duration {
        let allowed = Duration::from_nanos(self.deadline.timeout.nanoseconds());
        self.deadline.elapsed().saturating_sub(allowed)
    }
}

/// Unlocks explicitly, because closing does not if a forked child shares the descriptor.
struct LockedFile<'a>(&'a File);

impl Drop for LockedFile<'_> {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

impl Store for FileStore {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.with_file(|file| {
            let (_lock, mut entries) = self.lock_and_read(file, File::try_lock)?;
            // Not earlier: the file may hold other data, or belong to a world that refuses us.
            if self.owner {
                self.removal.get_or_init(|| Removal::new(&self.path));
            }
            entries.insert(key.into(), value.into());
            let content = [SIGNATURE, &encode(&entries)].concat();
            (process::check_file_size(content.len()))
                .and_then(|()| file.write_all_at(&content, 0))
                .and_then(|()| file.set_len(content.len() as u64))
                .or_could_not(format_args!("write {:?}", self.path))
        })
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        self.with_file(|file| Ok(self.lock_and_read(file, File::try_lock_shared)?.1.remove(key)))
    }

    fn into_provision(self: Box<Self>) -> Option<Provision> {
        Some(Box::new(self.removal.into_inner()?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::deadline::Timeout;
    use crate::error::Status;
    use crate::fuzzing::{self, damaged};

    fn content() -> Vec<u8> {
        let entries = Entries::from([("a".into(), vec![1; 9]), ("key".into(), vec![2; 200])]);
        [SIGNATURE, &encode(&entries)].concat()
    }

    proptest! {
        #![proptest_config(fuzzing::config())]

        #[test]
        fn a_damaged_file_is_used_afresh_or_left_alone(content in damaged(Just(content()))) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &content).unwrap();
            let mut store = FileStore::new(file.path(), false, Timeout::default().start()).unwrap();
            let outcome = store.set("key", b"value").and_then(|()| store.get("key"));
            if content.is_empty() || content.starts_with(SIGNATURE) {
                prop_assert_eq!(outcome, Ok(Some(b"value".into())));
            } else {
                prop_assert_eq!(outcome.unwrap_err().status, Status::InvalidArgument);
                prop_assert_eq!(std::fs::read(&file).unwrap(), content);
            }
        }
    }
}
