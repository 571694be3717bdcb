//! NVIDIA's optional libraries, found at run time under their versioned names.

use std::ffi::OsString;

use libloading::Library;

/// The file that the variable `setting` names, or else the first of `names` that loads. It is never unloaded.
pub fn open(setting: &str, names: &[&str]) -> Result<&'static Library, String> {
    let names = std::env::var_os(setting).map_or_else(|| names.iter().map(OsString::from).collect(), |path| vec![path]);
    // SAFETY: the initialisers of these libraries ask nothing of the caller.
    let library = names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
    library.map(|library| &*Box::leak(Box::new(library))).ok_or_else(|| format!("{} does not load", names[0].display()))
}

/// Declares `Api`, a table of C functions. Its `resolve` gives the name of the first that a library lacks.
macro_rules! api {
    ($($name:ident: fn($($argument:ty),*) -> $output:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl Api {
            fn resolve(library: &'static libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: the signatures are those of the library's header, and it is never unloaded.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,)* })
            }
        }
    };
}

pub(super) use api;
