//! Messages between processes, over Unix sockets with abstract names: those vanish with their process.
//!
//! Sending does not wait for the receiver's program, and messages with one label arrive in order.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

/// Names a socket.
pub type Address = u64;
/// A team, a topic, the sender's rank and the receiver's.
pub type Label = [u64; 4];

struct Inbox {
    messages: BTreeMap<Label, VecDeque<Vec<u8>>>,
    deliveries: u64,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox { messages: BTreeMap::new(), deliveries: 0 });
static DELIVERED: Condvar = Condvar::new();
static OWN_ADDRESS: Mutex<Option<Address>> = Mutex::new(None);
static CONNECTIONS: Mutex<BTreeMap<Address, UnixStream>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn unique_number() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

pub fn socket(address: Address) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rstar-emulator-{address:016x}"))
}

/// This process's address. The first call starts listening there.
pub fn own_address() -> io::Result<Address> {
    let mut own = lock(&OWN_ADDRESS);
    if let Some(address) = *own {
        return Ok(address);
    }
    let address = unique_number();
    let listener = UnixListener::bind_addr(&socket(address)?)?;
    thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            thread::spawn(move || receive_until_closed(BufReader::new(stream)));
        }
    });
    Ok(*own.insert(address))
}

fn receive_until_closed(mut stream: impl Read) -> io::Result<()> {
    loop {
        let [team, topic, from, to, len] = read_words(&mut stream)?;
        let mut message = vec![0; len as usize];
        stream.read_exact(&mut message)?;
        lock(&INBOX).messages.entry([team, topic, from, to]).or_default().push_back(message);
        wake();
    }
}

pub fn read_words<const N: usize>(stream: &mut impl Read) -> io::Result<[u64; N]> {
    let mut words = [[0; 8]; N];
    stream.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}

pub fn write_words(stream: &mut impl Write, words: &[u64]) -> io::Result<()> {
    stream.write_all(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
}

/// A message to a process that is gone is lost without a word, as over NVLink.
pub fn send(address: Address, [team, topic, from, to]: Label, message: &[u8]) {
    let mut connections = lock(&CONNECTIONS);
    let mut send = || {
        let stream = match connections.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(UnixStream::connect_addr(&socket(address)?)?),
        };
        write_words(stream, &[team, topic, from, to, message.len() as u64])?;
        stream.write_all(message)
    };
    if send().is_err() {
        connections.remove(&address);
    }
}

pub fn take(label: Label) -> Option<Vec<u8>> {
    lock(&INBOX).messages.get_mut(&label)?.pop_front()
}

/// A count to read before looking for messages, and to pass to [`await_delivery`] if there were none.
pub fn deliveries() -> u64 {
    lock(&INBOX).deliveries
}

pub fn await_delivery(seen: u64) {
    drop(DELIVERED.wait_while(lock(&INBOX), |inbox| inbox.deliveries == seen));
}

/// Makes everyone who waits look again.
pub fn wake() {
    lock(&INBOX).deliveries += 1;
    DELIVERED.notify_all();
}
